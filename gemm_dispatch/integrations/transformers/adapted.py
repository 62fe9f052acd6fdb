"""Runs experts that transformers cannot swap. Their modules keep their names and parameters."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate
from transformers.models.llama4 import modeling_llama4 as llama4
from transformers.models.step3p7 import modeling_step3p7 as step3p7

from gemm_dispatch.integrations.transformers.forward import experts_forward
from gemm_dispatch.integrations.transformers.packed import is_swappable


# The classes keep their names too, by which transformers' quantisers find and replace them.
class Llama4TextExperts(llama4.Llama4TextExperts):
    _apply_gate = _default_apply_gate
    forward = experts_forward  # type: ignore[assignment]


class Llama4TextMoe(llama4.Llama4TextMoe):
    """transformers' own sends every token through every expert, with a weight of 0 for most."""

    def forward(self, hidden_states: Tensor) -> Any:
        if not isinstance(self.experts, Llama4TextExperts):
            return super().forward(hidden_states)  # type: ignore[no-untyped-call]
        hidden = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(hidden)
        ids = logits.topk(self.top_k, dim=1).indices
        return self.shared_expert(hidden) + self.experts(hidden, ids, scores.gather(1, ids)), logits


class Step3p7Experts(step3p7.Step3p7Experts):
    forward = experts_forward


_FLAGS = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}


def adapt(model: Any) -> None:
    """Of a `PreTrainedModel`, for good."""
    flags = _FLAGS | {"config": model.config.get_text_config()}
    for module in model.modules():
        if type(module) is llama4.Llama4TextMoe:
            module.__class__ = Llama4TextMoe
        elif type(module) is llama4.Llama4TextExperts:
            module.__class__ = Llama4TextExperts
            vars(module).update(flags, is_transposed=True, weights_on_input=True)
        elif type(module) is step3p7.Step3p7Experts and not is_swappable(module):
            module.__class__ = Step3p7Experts
            vars(module).update(flags)


def foreign_experts(model: nn.Module) -> str | None:
    """The class of any routed experts that we do not run."""
    for path, module in model.named_modules():
        is_routed = path.endswith(".experts") or type(module).__name__.endswith("ParallelExperts")
        if is_routed and not any(map(is_swappable, module.modules())):
            return type(module).__name__
    return None
