"""Entry points, which engines load at every start. Outside the package, so as not to import it."""

import os


def vllm() -> None:
    switch = os.environ.get("GEMM_DISPATCH_VLLM", "").strip().lower()
    if switch not in ("", "0", "false", "no", "off"):
        from gemm_dispatch.integrations.vllm import install

        install()
