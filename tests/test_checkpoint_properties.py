"""`from_checkpoint` of any size of weights, whole or with one thing wrong."""

import pytest
import torch
from harness.examples import seeded
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn.functional import pad

from gemm_dispatch import QuantizedTensor
from gemm_dispatch.formats import FORMATS, blocks

AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
DTYPES = torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool


def words(nibbles, places=range(8)):
    padded = pad(nibbles, (0, -nibbles.shape[-1] % 8))
    return sum(padded[..., i::8] << 4 * place for i, place in enumerate(places)).int()


@st.composite
def int4_checkpoints(draw):
    """The arguments, and the weights that they stand for."""
    lead = draw(st.sampled_from([(), (2,), (2, 1), (0,)]))
    n, k = draw(st.integers(1, 20)), draw(st.integers(1, 150))
    group_size = draw(st.sampled_from(FORMATS["int4_zp"].group_sizes))
    layout = draw(st.sampled_from([None, "gptq", "gptq_v2", "awq"]))
    generator = torch.Generator().manual_seed(k)
    nibbles = torch.randint(16, (*lead, n, k), generator=generator)
    zeros, scales = torch.randint(1, 16, (2, *lead, n, blocks(k, group_size)), generator=generator)
    group = torch.arange(k) // (group_size or k)
    places = AWQ_NIBBLE_OF_COLUMN if layout == "awq" else range(8)
    points = words(zeros.mT, places) - 0x11111111 * (layout == "gptq")
    parts = words(nibbles), scales.float(), points.mT
    if layout:
        parts = words(nibbles.mT, places) if layout == "awq" else parts[0].mT, parts[1].mT, points
    arguments = dict(zip(("values", "scales", "zero_points"), parts, strict=True))
    arguments |= {"weight_shape": (n, k), "group_size": group_size, "layout": layout}
    return arguments, ((nibbles - zeros[..., group]) * scales[..., group]).float()


@seeded
@given(int4_checkpoints())
def test_int4_of_any_size_is_read_exactly(checkpoint):
    arguments, weights = checkpoint
    read = QuantizedTensor.from_checkpoint("int4_zp", **arguments)
    assert torch.equal(read.dequantize(), weights)


@seeded
@given(int4_checkpoints(), st.integers(-9, 9).filter(bool))
def test_a_wrong_k_is_refused_unless_the_words_hide_it(checkpoint, error):
    arguments, _ = checkpoint
    n, k = arguments["weight_shape"]
    assume(arguments["layout"] == "awq" or blocks(k + error, 8) != blocks(k, 8))
    with pytest.raises(ValueError, match=r"^(weight_shape|scales) must"):
        QuantizedTensor.from_checkpoint("int4_zp", **arguments | {"weight_shape": (n, k + error)})


@pytest.mark.parametrize(
    "format", ["fp8_block", "fp8", "int8", "int4", "int4_zp", "mxfp4", "nvfp4"]
)
@seeded
@given(data=st.data())
def test_an_odd_part_is_named_or_gives_weights_of_their_shape(format, data):
    spec, n = FORMATS[format], data.draw(st.integers(0, 3))
    shapes = spec.shapes((2, n, 64), spec.group_sizes[0], spec.block_rows)
    parts = {
        part.name: torch.zeros(shape).to(spec.published_dtypes(part)[0])
        for part, shape in zip(spec.parts, shapes, strict=True)
    }
    if format.startswith("int4"):
        parts["values"] = parts["values"][..., :8]
    name = data.draw(st.sampled_from(list(parts)))
    right = parts[name]
    shape = data.draw(
        st.just(right.shape) | st.lists(st.sampled_from([0, 1, 2, n, 16]), max_size=4)
    )
    parts[name] = torch.zeros(shape).to(data.draw(st.just(right.dtype) | st.sampled_from(DTYPES)))
    try:
        read = QuantizedTensor.from_checkpoint(format, **parts)
    except (TypeError, ValueError) as error:
        assert (parts[name].shape, parts[name].dtype) != (right.shape, right.dtype)
        assert any(f"{part} must have" in str(error) for part in parts)
    else:
        assert read.dequantize().shape == read.shape
        assert name == "values" or read.shape == (2, n, 64)
