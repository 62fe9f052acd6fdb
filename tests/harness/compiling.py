"""`torch.compile`, whole and counted."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from harness.versions import require_full_graphs


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    require_full_graphs()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, dynamic=True), counter
