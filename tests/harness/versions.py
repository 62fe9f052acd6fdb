"""Skips for what old versions of torch lack."""

import pytest

from gemm_dispatch.torch_versions import COMPILES_OPS, is_at_least


def require_full_graphs():
    if not COMPILES_OPS:
        pytest.skip("before torch 2.8 the ops break a compiled graph")


def require_torch(release, feature):
    if not is_at_least(release):
        pytest.skip(f"torch has no {feature} before {release}")
