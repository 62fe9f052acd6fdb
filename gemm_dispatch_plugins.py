"""Entry points, which engines load at every start. Outside the package, so as not to import it."""

import os


def vllm() -> None:
    if _is_set("GEMM_DISPATCH_VLLM"):
        from gemm_dispatch.integrations.vllm import install

        install()


def sglang() -> None:
    if _is_set("GEMM_DISPATCH_SGLANG"):
        try:
            from gemm_dispatch.integrations.sglang import install

            install()
        except Exception as error:  # SGLang would log it, and serve without us
            raise SystemExit(f"{type(error).__name__}: {error}") from error


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")
