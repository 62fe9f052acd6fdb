"""Runs tests/serving beside each version of an engine that a plug-in supports."""

import re
import sys
import sysconfig
from importlib import metadata

import pytest
from harness.projects import ROOT, make_environment, run

from gemm_dispatch.integrations import sglang, vllm

pytestmark = [pytest.mark.install, pytest.mark.skipif(sys.platform != "linux", reason="engines")]

# What their layers import. All that they ask for would bring another torch, and 10 GB.
NEEDED = {
    "vllm": """
        aiohttp blake3 cachetools cbor2 cloudpickle compressed-tensors depyf einops fastapi ijson
        llguidance mistral-common msgspec openai openai-harmony partial-json-parser pillow
        prometheus-client py-cpuinfo pybase64 pyzmq requests uvloop xgrammar meteorjson oss-harmony
    """,
    "sglang": """
        aiohttp compressed-tensors einops fastapi gguf ipython kernels msgspec openai orjson
        partial-json-parser pillow pybase64 pyzmq requests sentencepiece torchvision
        transformers xgrammar
    """,
}
ENGINES = [("vllm", f"{version}.0") for version in vllm.HOOKS.tested]
ENGINES += [("sglang", version) for version in sglang.HOOKS.tested]


@pytest.mark.parametrize("engine, version", ENGINES)
def test_the_plug_in(engine, version, tmp_path):
    python = make_environment(tmp_path)
    (packages,) = tmp_path.glob("environment/lib/*/site-packages")
    # This environment's torch, and the project as it is installed here.
    (packages / "outer.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    pip = python, "-m", "pip", "install", "--no-compile"
    run(*pip, "--no-deps", f"{engine}=={version}", cwd=tmp_path)
    described = (packages / f"{engine}-{version}.dist-info/METADATA").read_text()
    asked = re.findall(r"^Requires-Dist: (([\w.-]+)[^;\n]*)", described, re.MULTILINE)
    needed = NEEDED[engine].split()
    wanted = (pin for pin, name in asked if name.lower().replace("_", "-") in needed)
    # SGLang imports dill without asking for it. The pin finds the torchvision for this torch.
    run(*pip, *wanted, "dill", f"torch=={metadata.version('torch')}", cwd=tmp_path)
    # A plugin of the outer environment may belong to a package that the engine has replaced.
    pytest_run = python, "-m", "pytest", "-q", "tests/serving"
    log = run(*pytest_run, cwd=ROOT, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    print(log.splitlines()[-1])
    assert " passed" in log
