"""These need vLLM. With no GPU it is told of an H100, and its tensors stay on the CPU."""

import importlib.util

import torch
from harness.vllm_posing import pose_as_an_h100

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
elif not torch.cuda.is_available():
    pose_as_an_h100()
