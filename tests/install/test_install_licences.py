"""The licence and the notices that go with every copy."""

import email
import sys
import zipfile
from importlib import metadata

import pytest
from harness.projects import ROOT, copy_project, make_sdist, run

TEXTS = {
    "LICENSE": "Apache License\n                           Version 2.0",
    "NOTICE": "Copyright the gemm_dispatch authors",
    "licenses/CUTLASS.txt": "NVIDIA CORPORATION & AFFILIATES",
    "licenses/pybind11.txt": "Wenzel Jakob",
}


def test_the_sdist_and_a_wheel_built_from_it_carry_every_notice(tmp_path):
    run("tar", "-xf", make_sdist(copy_project(tmp_path)), cwd=tmp_path)
    (unpacked,) = tmp_path.glob("gemm_dispatch-*")
    script = "from build_support import backend; backend.build_wheel('dist')"
    run(sys.executable, "-c", script, cwd=unpacked, GEMM_DISPATCH_SKIP_KERNELS=1)

    (path,) = unpacked.glob("dist/*.whl")
    with zipfile.ZipFile(path) as wheel:
        info = zipfile.Path(wheel, f"{unpacked.name}.dist-info/")
        fields = email.message_from_bytes((info / "METADATA").read_bytes())
        assert fields["License-Expression"] == "Apache-2.0"
        assert sorted(fields.get_all("License-File")) == sorted(TEXTS)
        for name, text in TEXTS.items():
            assert text in (unpacked / name).read_text()
            assert (info / "licenses" / name).read_bytes() == (ROOT / name).read_bytes()


def test_cutlass_notice_is_that_of_the_release_compiled_in():
    try:
        notice = metadata.distribution("nvidia-cutlass").read_text("licenses/LICENSE.txt")
    except metadata.PackageNotFoundError:
        pytest.skip("needs the dev extra")
    assert (ROOT / "licenses/CUTLASS.txt").read_text() == notice
