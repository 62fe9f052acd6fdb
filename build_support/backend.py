"""setuptools' PEP 517 backend, asking for the compiler's wheels only where kernels get built."""

from __future__ import annotations

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from build_support import NoKernels
from build_support.dependencies import build_requirements
from build_support.toolkit import find_toolkit

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    try:
        return build_requirements(find_toolkit())
    except NoKernels:
        return []


get_requires_for_build_editable = get_requires_for_build_wheel
