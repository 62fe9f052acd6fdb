"""A process group, and what its ranks tell each other about a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gemm_dispatch.activations import ACTIVATIONS
from gemm_dispatch.quant.checks import FLOAT_DTYPES


class Ranks:
    """Its one collective is `all_to_all_single`, which gloo has for CUDA tensors too."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "expert_parallel_moe needs a process group: start under torchrun and call "
                "torch.distributed.init_process_group, or use fused_moe in one process"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this rank is in, got {group!r}")
        self._group = group
        self.own, self.count = dist.get_rank(group), dist.get_world_size(group)

    def swap(self, sent: Tensor) -> Tensor:
        """Sends `sent[r]` to rank r, and returns what each rank sent to this one."""
        received = torch.empty_like(_sendable(sent))
        dist.all_to_all_single(received, _sendable(sent), group=self._group)
        return received.view(sent.dtype)

    def gather(self, own: Tensor) -> Tensor:
        return self.swap(own.expand(self.count, *own.shape).contiguous())

    def swap_rows(
        self, sent: Tensor, sent_rows: list[int], received: Tensor, received_rows: list[int]
    ) -> None:
        tensors = _sendable(received), _sendable(sent)
        dist.all_to_all_single(*tensors, received_rows, sent_rows, group=self._group)


def _sendable(tensor: Tensor) -> Tensor:
    """In torch 2.1, gloo has no bf16."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.bfloat16 else tensor


class Summary(NamedTuple):
    """One rank's call. The ranks may differ only in the first two fields."""

    experts: int
    tokens: int
    hidden_size: int
    top_k: int
    dtype: int
    """An index into `FLOAT_DTYPES`."""
    activation: int
    """Its checksum."""
    weights_on_input: int
    max_tokens: int
    """0 in the exact exchange."""

    def gather(self, ranks: Ranks, device: torch.device) -> Tensor:
        """Every rank's as a row, without a sync."""
        return ranks.gather(torch.tensor(self, device="cpu").to(device, non_blocking=True))

    def shared(self) -> dict[str, object]:
        names = {each.checksum: name for name, each in ACTIVATIONS.items()}
        return {
            "hidden size": self.hidden_size,
            "top-k": self.top_k,
            "dtype": FLOAT_DTYPES[self.dtype],
            "activation": names.get(self.activation, f"one with checksum {self.activation:x}"),
            "weights_on_input": bool(self.weights_on_input),
            "max_tokens": self.max_tokens or None,
        }


def require_agreement(summaries: Sequence[Summary]) -> None:
    """Every rank sees the same summaries, so all raise or none does."""
    expected = summaries[0].shared()
    for rank, summary in enumerate(summaries):
        for name, value in summary.shared().items():
            if value != expected[name]:
                raise ValueError(
                    f"every rank must have the same {name}, "
                    f"got {expected[name]} on rank 0 and {value} on rank {rank}"
                )
