"""What must hold on every supported torch, though each gets there differently."""

import pickle

import pytest
import torch

import gemm_dispatch
from gemm_dispatch import QuantizedTensor, torch_versions
from gemm_dispatch.ops import dense


@pytest.mark.parametrize(
    ("version", "expected"),
    [("2.1.0+corex.3.2.3", False), ("2.8.0a0+git1234", True), ("2.10.0", True)],
)
def test_versions_compare_by_release(version, expected, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert torch_versions.is_at_least("2.8") is expected


def test_public_functions_are_wrapped_only_on_old_versions_and_still_pickle():
    assert (gemm_dispatch.gemm is dense.gemm) == torch_versions.COMPILES_OPS
    assert pickle.loads(pickle.dumps(gemm_dispatch.gemm)) is gemm_dispatch.gemm


@pytest.mark.skipif(torch_versions.COMPILES_OPS, reason="this torch traces the ops")
def test_an_old_compiler_runs_the_ops_between_its_graphs():
    def doubled(a, out):
        return 2 * gemm_dispatch.gemm(a + 1, a, out=out)

    a, out = torch.ones(2, 2), torch.zeros(2, 2)
    assert torch.compile(doubled, backend="aot_eager")(a, out).tolist() == [[8, 8]] * 2
    assert out.tolist() == [[4, 4]] * 2
    assert torch.compile(gemm_dispatch.gemm, backend="aot_eager")(a, a).tolist() == [[2, 2]] * 2
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"disable.*gemm"):
        torch.compile(doubled, backend="aot_eager", fullgraph=True)(a, out)


def test_e8m0_scales_need_no_such_dtype():
    codes = torch.tensor([[0, 1, 127, 254, 255]], dtype=torch.uint8)
    values = torch.ones(1, 5 * 128).to(torch.float8_e4m3fn)
    weights = QuantizedTensor.from_checkpoint("fp8_block", values, codes)
    scales = weights.dequantize(torch.float32)[0, ::128]
    assert scales[:4].tolist() == [2.0**-127, 2.0**-126, 1, 2.0**127] and scales[4].isnan()
