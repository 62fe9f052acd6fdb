"""Each file needs its engine. With no GPU tensors stay on the CPU, and vLLM is told of an H100."""

from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from harness.vllm_posing import pose_as_an_h100

collect_ignore_glob = [f"test_{name}_*.py" for name in ("vllm", "sglang") if not find_spec(name)]
if find_spec("vllm") and not torch.cuda.is_available():
    pose_as_an_h100()


def pytest_runtest_setup(item):
    if "vllm" in item.path.name and "int4 by row" in item.name and version("vllm") >= "0.36":
        pytest.skip("this vLLM refuses the checkpoint before we see it")
