from setuptools import Extension, setup

from build_support.command import BuildKernels

setup(
    # Which sources go in depends on the target cards: see build_support/sources.py.
    ext_modules=[Extension("gemm_dispatch._kernels", sources=[])],
    cmdclass={"build_ext": BuildKernels},
)
