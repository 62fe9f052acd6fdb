"""Stand-ins for CUDA toolkits."""

import pytest

from build_support import toolkit


@pytest.fixture(autouse=True)
def no_build_settings(monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH", "CUTLASS_DIR", "MAX_JOBS", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(toolkit, "visible_cards", list)


def write(path, text="", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def make_toolkit(home, release="13.0"):
    """An nvcc that, like the real one, finds its files from the path it was called by."""
    write(home / "targets/include/cuda.h")
    write(home / "lib/libcudart_static.a")
    script = f"""#!/bin/sh
        case $1 in
          --version) echo "Cuda compilation tools, release {release}, V{release}.88";;
          --dryrun) echo "#$ _HERE_=${{0%/*}}"
                    echo "#$ INCLUDES=\\"-I${{0%/*}}/../targets/include\\"  ";;
        esac >&2"""
    return write(home / "bin/nvcc", script, 0o755)
