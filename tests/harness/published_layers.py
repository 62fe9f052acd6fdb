"""One layer of experts on disk, for an engine to load."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from gemm_dispatch import quantize
from gemm_dispatch.formats import FORMATS
from harness import choose, make_layer
from harness.published import REMARKS, expert_tensors, publish

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
EXPERTS, HIDDEN, INNER = 4, 256, 512
W4A8_KINDS = ["int4", "gptq", "gpt-oss"]


def splits(kinds):
    """gpt-oss's model shards it; and moe_wna16 cannot load zero points for some experts only."""
    pairs = [(kind, split) for kind in kinds if kind != "gpt-oss" for split in ("tp", "ep")]
    return [pair for pair in pairs if pair != ("gptq with zeros", "ep")]


class PublishedLayer:
    """`case` is its weights as we hold them, with some tokens."""

    def __init__(self, kind, tokens=9, top_k=2, seed=0, activation="silu"):
        self.kind, self.path = kind, Path(tempfile.mkdtemp(), "model.safetensors")
        ids, bias = choose(tokens, top_k, EXPERTS), None
        if kind == "gpt-oss":
            activation, bias = "swiglu_oai", "row"
        sizes, options = (EXPERTS, HIDDEN, INNER), {"activation": activation, "seed": seed}
        case = make_layer(torch.device("cpu"), ids, *sizes, bias=bias, **options).map(torch.clone)
        if kind == "gpt-oss":
            tensors = {"w13_bias": case.w13_bias, "w2_bias": case.w2_bias}
            for name in ("w13", "w2"):
                parts, packed = publish(kind, getattr(case, name))
                tensors |= {f"{name}_{suffix}": part for suffix, part in parts.items()}
                case = case.but(**{name: packed})
        else:
            tensors, w13, w2 = expert_tensors(kind, case.w13, case.w2)
            case = case.but(w13=w13, w2=w2)
        save_file(tensors, self.path)
        self.case = case.map(lambda tensor: tensor.to(DEVICE))

    def with_fp8_inputs(self):
        def repacked(w):
            format = FORMATS[f"{w.format}_fp8"]
            values = format.pack(FORMATS[w.format].unpack(w.values, w.shape[-1]))
            return w.of_parts(
                format.name, (values, w.scales), w.shape[-1], w.dtype, w.group_size, 1
            )

        return self.case.but(w13=repacked(self.case.w13), w2=repacked(self.case.w2))

    def in_bf12(self):
        case = self.case
        return case.but(w13=quantize(case.w13, "bf12"), w2=quantize(case.w2, "bf12"))

    def check_sum_of_ranks(self, results):
        exact, total = self.case.reference.exact, sum(result.double() for result in results)
        assert (total - exact).norm() / exact.norm() < (0.04 if "8" in self.kind else 0.008)


def assert_is_ours(lines, kind):
    (line,) = lines
    assert line.startswith("gemm_dispatch runs 1 of 1 expert layers")
    assert line.endswith(REMARKS.get(kind, "expert layers"))


def addresses(layer):
    return [parameter.data_ptr() for parameter in layer.parameters()]


def assert_held_once(operands, layer, allocated):
    """The values lie where they were loaded, and the layer holds little but the operands."""
    parts = [getattr(weights, "parts", [weights]) for weights in operands[:2]]
    assert {values.data_ptr() for values, *_ in parts} <= allocated
    assert {part.data_ptr() for some in parts for part in some} <= set(addresses(layer))
    held = sum(parameter.untyped_storage().nbytes() for parameter in layer.parameters())
    assert held < 1.03 * sum(part.nbytes for some in parts for part in some)
