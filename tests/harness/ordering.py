"""Checks that a call keeps to its stream's order, and does not wait for it."""

import torch

from gemm_dispatch import group_gemm
from harness import capture, every_kernel, hold_stream, poison

SYNCING = ["torch"]


def returns_while_the_stream_is_busy(call):
    hold_stream(5)
    released = torch.cuda.Event()
    released.record()
    call()
    return not released.query()


class SlowCopy:
    """Copies `source` to `target` with a `group_gemm` that stores only after a long K loop.

    It multiplies by an identity padded with zeros, so any bits that are finite as fp16 survive.
    """

    def __init__(self, source, target, k=8192):
        values, self._out = (t.view(torch.float16).view(-1, 64) for t in (source, target))
        self._x = torch.nn.functional.pad(values, (0, k - 64))
        self._w = torch.eye(64, k, dtype=torch.float16, device=source.device)[None]
        self._counts = torch.tensor([len(values)], dtype=torch.int32, device=source.device)

    def __call__(self):
        group_gemm(self._x, self._w, self._counts, out=self._out)


def check_back_to_back(case, reset, chain):
    """Runs `chain` with no gaps between its kernels, eagerly and in a graph."""
    for kernel in every_kernel(case.problem(), without=SYNCING):
        with kernel:
            chain()
            reset()
            hold_stream(0.5)
            case.check(chain())
            graph, result = capture(chain)
            for _ in range(2):
                reset()
                poison(result)
                graph.replay()
                case.check(result)
