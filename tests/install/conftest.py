import os

import pytest


@pytest.fixture
def no_cuda(tmp_path):
    """Variables that hide the machine's toolkit and, behind an empty file, its driver."""
    folder = tmp_path / "cuda"
    folder.mkdir()
    (folder / "libcuda.so.1").touch()
    libraries = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"CUDA_HOME": folder, "LD_LIBRARY_PATH": libraries}
