"""Runs tests/serving beside each version of vLLM that the plug-in supports."""

import re
import sys
import sysconfig

import pytest
from harness.projects import ROOT, make_environment, run

from gemm_dispatch.integrations.vllm.hooks import TESTED

pytestmark = [pytest.mark.install, pytest.mark.skipif(sys.platform != "linux", reason="vLLM")]

# What vLLM's layers import. All that it asks for would bring another torch, and 10 GB.
NEEDED = """
    aiohttp blake3 cachetools cbor2 cloudpickle compressed-tensors depyf einops fastapi ijson
    llguidance mistral-common msgspec openai openai-harmony partial-json-parser pillow
    prometheus-client py-cpuinfo pybase64 pyzmq requests uvloop xgrammar meteorjson oss-harmony
"""


@pytest.mark.parametrize("version", TESTED)
def test_the_plug_in(version, tmp_path):
    python = make_environment(tmp_path)
    (packages,) = tmp_path.glob("environment/lib/*/site-packages")
    # This environment's torch, and the project as it is installed here.
    (packages / "outer.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    pip = python, "-m", "pip", "install", "--no-compile"
    run(*pip, "--no-deps", f"vllm=={version}.0", cwd=tmp_path)
    metadata = (packages / f"vllm-{version}.0.dist-info/METADATA").read_text()
    asked = re.findall(r"^Requires-Dist: (([\w.-]+)[^;\n]*)", metadata, re.MULTILINE)
    wanted = (pin for pin, name in asked if name.lower().replace("_", "-") in NEEDED.split())
    run(*pip, *wanted, cwd=tmp_path)
    log = run(python, "-m", "pytest", "-q", "tests/serving", cwd=ROOT)
    print(log.splitlines()[-1])
    assert " passed" in log
