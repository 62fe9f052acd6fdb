"""The models that the tuner and the benchmarks know by name."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    """The sizes of a model's feed-forward layer. A dense model has one expert."""

    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gated: bool = True
    bias: bool = False
    # These three describe its expert layer only, not its lone GEMMs.
    interleaved: bool = False
    transposed: bool = False
    layer_bias: bool = False
    scheme: str = ""
    """How its weights are quantised, if they are."""
    w2_scheme: str | None = None
    """Where it differs from `scheme`."""
    gemms_transposed: bool = False

    @property
    def gating(self) -> str:
        return "interleaved" if self.interleaved else "halves" if self.gated else "none"

    @property
    def schemes(self) -> dict[str, str]:
        return {"w13": self.scheme, "w2": self.scheme if self.w2_scheme is None else self.w2_scheme}

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """N and K of its two GEMMs."""
        up = 2 * self.intermediate if self.gated else self.intermediate
        return {"w13": (up, self.hidden), "w2": (self.hidden, self.intermediate)}


PRESETS = {
    model.name: model
    for model in (
        Model("wide-128", 128, 8, 3584, 4736),
        Model("qwen3-30b", 128, 8, 2048, 768),
        Model("qwen3-next", 512, 10, 2048, 512),
        Model("mixtral", 8, 2, 4096, 14336),
        Model("dsv3-tp8", 256, 8, 7168, 256),
        Model("qwen3-235b", 128, 8, 4096, 1536),
        Model("qwen3.5-35b", 256, 8, 2048, 512),
        Model("deepseek-v3", 256, 8, 7168, 2048),
        Model(
            "gpt-oss-120b", 128, 4, 2880, 2880, interleaved=True, transposed=True, layer_bias=True
        ),
        Model("granite-1b", 32, 8, 1024, 512),
    )
}
