"""How much memory a call takes."""

import torch
from torch.profiler import profile

MIB = 2**20


def bytes_beyond_the_result(case):
    """The peak of what a call allocates when its result is allocated for it."""
    if case.args[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = case()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - result.nbytes
    with profile(profile_memory=True) as trace:
        result = case()
    sizes = [event.self_cpu_memory_usage for event in trace.events()]
    assert result.nbytes in sizes
    sizes.remove(result.nbytes)
    return max(sizes)
