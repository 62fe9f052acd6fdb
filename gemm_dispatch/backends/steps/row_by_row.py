"""Makes one of torch's ops batch-invariant."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def row_by_row(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Each gets memory of its own, since a library's path through a row depends on its address."""
    return torch.stack([function(row.clone(memory_format=torch.contiguous_format)) for row in rows])
