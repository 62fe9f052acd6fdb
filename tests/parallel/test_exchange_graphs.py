"""`expert_parallel_moe` under torch.compile and in CUDA graphs.

Each `on_rank_` function runs in every process.
"""

import warnings

import pytest
import torch
import torch.distributed as dist
from harness import choose, quantized_layer
from harness.groups import EXPERTS, TOKENS, on
from harness.shards import make_shards
from harness.versions import require_full_graphs

from gemm_dispatch import use_backend
from gemm_dispatch.activations import Activation
from gemm_dispatch.dispatch.resolver import Refusal
from gemm_dispatch.parallel import expert_parallel_moe


def on_rank_compiled(device, dtype):
    torch.compiler.reset()

    clamped = Activation("silu", limit=2)

    def fixed(*args):
        on_input = dtype == torch.bfloat16  # fp16 would then leave out its headroom
        options = {"activation": clamped, "weights_on_input": on_input}
        return expert_parallel_moe(*args, max_tokens=32, **options)

    compiled = {
        fixed: torch.compile(fixed, fullgraph=True, dynamic=True, backend="aot_eager"),
        expert_parallel_moe: torch.compile(expert_parallel_moe, dynamic=True, backend="eager"),
    }
    for turn, tokens in enumerate([(9, 20), (7, 11)]):
        shards = make_shards(device, tokens, (4, 5), dtype=dtype)
        arguments = [tensor.clone() for tensor in shards.own.args]
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = [function(*arguments) for function in compiled.values()]
        assert all(map(torch.equal, results, (function(*arguments) for function in compiled)))


@on("2 ranks")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_both_exchanges_compile_once_and_the_fixed_one_whole(run, dtype):
    require_full_graphs()
    run(on_rank_compiled, dtype)


def on_rank_compiled_refusal(device):
    shards = make_shards(device, (5, 0), EXPERTS, sizes=(128, 128))
    shards.whole = quantized_layer(shards.whole, "int8")
    for max_tokens in (None, 8):
        torch.compiler.reset()
        whole = max_tokens is not None
        compiled = torch.compile(expert_parallel_moe, fullgraph=whole, backend="aot_eager")
        for turn in range(2):
            if turn and dist.get_rank() == 1:
                with use_backend("cublas"), pytest.raises(Refusal, match="'cublas' cannot take"):
                    compiled(*shards.own.args, max_tokens=max_tokens)
            shards.check(compiled(*shards.own.args, max_tokens=max_tokens))


@on("2 ranks")
def test_compiled_code_refuses_in_time_for_a_retry(run):
    require_full_graphs()
    run(on_rank_compiled_refusal)


def on_rank_syncs(device):
    shards = make_shards(device, TOKENS, EXPERTS)
    for exchange, expected in (("exact", 1), ("fixed", 0)):
        shards(exchange)  # NCCL connects at its first collective
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                shards(exchange)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        syncs = [str(w) for w in caught if "called a synchronizing" in str(w.message)]
        assert len(syncs) == expected, (exchange, syncs)


@on("nccl")
def test_the_exact_exchange_syncs_once_and_the_fixed_one_never(run):
    run(on_rank_syncs)


def on_rank_graph(device, tokens, format):
    shards = make_shards(device, (tokens,), (8,), sizes=(256, 128), bias="row")
    if format:
        shards.whole = quantized_layer(shards.whole, format)
    shards("fixed", max_tokens=tokens + 1)
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread may query an event in the meantime.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = shards("fixed", max_tokens=tokens + 1)
        with pytest.raises(ValueError, match="max_tokens must be given in a CUDA graph"):
            shards("exact")
    for seed in (1, 2):
        shards.whole.hidden.neg_()
        shards.whole.ids.copy_(choose(tokens, 3, 9, seed=seed) - 1)
        graph.replay()
        shards.check(result)


@on("nccl")
@pytest.mark.parametrize(("tokens", "format"), [(3, None), (40, None), (40, "fp8_block")])
def test_a_graph_of_the_fixed_exchange_replays_with_new_routing(run, tokens, format):
    run(on_rank_graph, tokens, format)
