"""CUDA graphs and stream timing."""

import torch


def capture(function):
    """The graph of `function()`, and its result.

    `torch.cuda.graph` also empties the allocator's cache, which is too slow to do per kernel.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            result = function()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph, result


def hold_stream(milliseconds):
    """Keeps the current stream busy, so that what is launched next queues and runs back to back."""
    torch.cuda._sleep(int(milliseconds * 2e6))
