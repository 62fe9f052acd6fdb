"""Runs vLLM's expert layers on `fused_moe`. vLLM calls `install` if GEMM_DISPATCH_VLLM is set."""

from __future__ import annotations

from gemm_dispatch.integrations.vllm.hooks import HOOKS

__all__ = ["install"]


def install() -> None:
    """Expert layers that are built from now on are ours, if we can run them as specified."""
    HOOKS.require()
    from gemm_dispatch.integrations.vllm import takeover  # its imports are among those hooks

    takeover.install()
