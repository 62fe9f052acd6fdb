"""`expert_parallel_moe` in real processes. Each `on_rank_` function runs in all of them."""

import contextlib
import datetime
import itertools
import os
import random
import re
import signal
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import FORMATS, choose, poisoned_allocations, quantized_layer
from harness.ranks import DIED, ROOT, Ranks
from harness.shards import Shards, make_shards
from harness.versions import require_full_graphs

from gemm_dispatch import batch_invariant, explain, fused_moe, use_backend
from gemm_dispatch.activations import ACTIVATIONS, Activation
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch.plans import forget_plans
from gemm_dispatch.dispatch.resolver import Refusal
from gemm_dispatch.dispatch.table import forget_tables
from gemm_dispatch.dispatch.table_file import Entry, Timing
from gemm_dispatch.parallel import expert_parallel_moe
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.jobs.models import model_jobs
from gemm_dispatch.tune.jobs.presets import Model
from gemm_dispatch.tune.store import Store

EXCHANGES = "exact", "fixed"
TOKENS, EXPERTS = (9, 20, 1, 6), (4, 3, 3, 3)
GROUPS = {
    "2 ranks": ("cpu", 2, "gloo"),
    "4 ranks": ("cpu", 4, "gloo"),
    "nccl": ("cuda", 1, "nccl"),
    "2 ranks on one card": ("cuda", 2, "gloo"),
}


@pytest.fixture(scope="module")
def group_named():
    groups = {name: Ranks(*group[1:]) for name, group in GROUPS.items()}
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(ranks) for name, ranks in groups.items()}


def on(*names):
    """Gives a test `run(function, *args)`, which calls `function(device, *args)` on each rank."""
    marks = {"cpu": (), "cuda": pytest.mark.gpu}
    groups = [pytest.param(name, marks=marks[GROUPS[name][0]]) for name in names]
    return pytest.mark.parametrize("run", groups, indirect=True)


@pytest.fixture
def run(request, group_named):
    device = GROUPS[request.param][0]
    return lambda function, *args: group_named[request.param](function, device, *args)


everywhere, on_cpus = on(*GROUPS), on("2 ranks", "4 ranks")


def check(shards):
    for exchange in EXCHANGES:
        with poisoned_allocations() if shards.whole.hidden.is_cpu else contextlib.nullcontext():
            result = shards(exchange)
        assert torch.equal(result, shards(exchange))
        shards.check(result)
        if result.is_cpu:  # a GPU's kernels for two batches may round differently
            shards.check_against_one_process(result)


LAYERS = {
    "even": {"tokens": (8,) * 4, "experts": (4,) * 4},
    "experts that do not divide": {},
    "a rank with no tokens": {"tokens": (0, 7, 0, 5)},
    "no tokens at all": {"tokens": (0,) * 4},
    "a rank with no experts": {"experts": (5, 0, 0, 2)},
    "one token each": {"tokens": (1,) * 4},
    "prefill": {"tokens": (300, 90, 0, 200)},
    "top 1": {"top_k": 1},
    "top 0": {"top_k": 0},
    "no hidden size": {"sizes": (0, 32)},
    "hidden size 1": {"sizes": (1, 32)},
    "odd sizes and strides": {"sizes": (37, 19), "x": "col", "w": "col", "routing": "strided"},
    "float16 with its weights": {"dtype": torch.float16, "weights_dtype": torch.float16},
    "float32": {"dtype": torch.float32},
    **{name: {"activation": name, "bias": "row"} for name in ACTIVATIONS},
}


def on_rank_layer(device, options):
    check(make_shards(device, **{"tokens": TOKENS, "experts": EXPERTS} | options))


@everywhere
@pytest.mark.parametrize("name", LAYERS)
def test_matches_one_process(run, name):
    run(on_rank_layer, LAYERS[name])


@on_cpus
def test_float64(run):
    run(on_rank_layer, {"dtype": torch.float64, "weights_dtype": torch.float64, "sizes": (9, 8)})


def on_rank_quantized(device, format):
    for experts in (EXPERTS, (5, 0, 0, 2)):
        shards = make_shards(device, TOKENS, experts, sizes=(256, 128), bias="row")
        shards.whole = quantized_layer(shards.whole, format)
        check(shards)


@everywhere
@pytest.mark.parametrize("format", FORMATS)
def test_quantized_experts(run, format):
    run(on_rank_quantized, format)


def on_rank_weights_on_input(device, dtype, format):
    shards = make_shards(device, TOKENS, EXPERTS, sizes=(128, 128), dtype=dtype, bias="row")
    whole = quantized_layer(shards.whole, format) if format else shards.whole
    shards.whole = whole.but(weights_on_input=True)
    check(shards)


@everywhere
@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.float16, None), (torch.bfloat16, "fp8")], ids=str
)
def test_weights_on_input(run, dtype, format):
    run(on_rank_weights_on_input, dtype, format)


def on_rank_one_takes_all(device):
    shards = make_shards(device, (12,) * 4, (3,) * 4, bias="row")
    shards.whole.ids.copy_(choose(len(shards.whole.ids), 3, 3) + sum(shards.experts) - 3)
    shards.whole.poison_unused()
    check(shards)


@everywhere
def test_no_token_is_dropped_when_one_rank_gets_all_and_the_others_none(run):
    run(on_rank_one_takes_all)


def on_rank_sentinels(device):
    count = dist.get_world_size()
    experts = sum(EXPERTS[:count])
    ids = [[0, -1, experts - 1], [-1, -1, -(2**32)], [experts, 2**32, 2**31 - 1], [1, 1, 2**62]]
    shards = make_shards(device, (4,) * 4, EXPERTS, ids=ids * count, bias="row")
    shards.whole.poison_unused()
    check(shards)
    for exchange in EXCHANGES:
        assert shards(exchange).any(1).tolist() == [True, False, False, True]


@everywhere
def test_sentinel_ids(run):
    run(on_rank_sentinels)


def on_rank_random(device):
    generator = random.Random(0)
    for seed in range(15):
        tokens, experts = ([generator.choice([0, 1, 2, 5, 11]) for _ in range(4)] for _ in "te")
        experts[seed % 2] += 1
        count, top_k = dist.get_world_size(), generator.randint(1, 5)
        torch.manual_seed(seed)
        ids = torch.randint(-1, sum(experts[:count]) + 1, (sum(tokens[:count]), top_k))
        sizes = generator.randint(8, 40), generator.randint(8, 20)
        check(make_shards(device, tokens, experts, ids=ids, sizes=sizes, bias="row", seed=seed))


@on_cpus
def test_random_layers(run):
    run(on_rank_random)


def on_rank_sums(device):
    def results(*values):
        """Two experts to a rank, which give these constants; chosen last first."""
        shards = make_shards(device, (1,) * 4, (2,) * 4, ids=[[*range(7, -1, -1)]] * 4, bias="row")
        shards.whole.w2.zero_()
        shards.whole.weights.fill_(1)
        shards.whole.w2_bias.copy_(torch.tensor(values)[:, None])
        return {value for exchange in EXCHANGES for value in shards(exchange).flatten().tolist()}

    assert results(256, 0, 1, 0, 1, 0, 0, 0) == {258}, "bf16 sums would give 256"
    assert results(2**24, 0, 1, 0, -(2**24), 0, 1, 0) == {1}, "the reverse order would give 2"
    assert results(256, 1, -256, 0, 0, 0, 0, 0) == {0}, "one process would give 1"


@on("4 ranks")
def test_parts_are_rounded_on_their_ranks_and_summed_in_fp32_in_rank_order(run):
    run(on_rank_sums)


def on_rank_traffic(device):
    count = dist.get_world_size()
    ids = [[0, 1, 2, 3], [0, 1, 4, 5], [-1] * 4] * count
    shards = make_shards(device, (3,) * 4, (4,) * 4, ids=ids)
    packet, result = 64 * 2 + 4 * 8 + 16, 64 * 2
    for exchange, rows in (("exact", 3), ("fixed", 3 * count)):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            shards(exchange)
        there, back = (call.args for call in spy.call_args_list[-2:])
        assert spy.call_count == (4 if exchange == "exact" else 2)
        assert (there[1].nbytes, back[0].nbytes) == (rows * packet, rows * result)
        assert exchange == "fixed" or there[3] == [2, 1, 0, 0][:count]


@on_cpus
def test_a_token_goes_to_a_rank_once_in_the_documented_bytes(run):
    run(on_rank_traffic)


def on_rank_fp8_decode(device):
    for tokens in ((4, 4), (3, 2), (1, 1)):
        # Only the first token needs rank 1.
        ids = [[0, 2]] + [[0, 1]] * (sum(tokens) - 1)
        shards = make_shards(device, tokens, (2, 2), ids=ids, sizes=(128, 128), dtype=torch.float32)
        shards.whole = quantized_layer(shards.whole, "fp8_block")
        check(shards)
        shards.check_against_one_process(shards("fixed", max_tokens=9))


@on("2 ranks")
def test_an_fp8_token_depends_neither_on_spare_slots_nor_on_what_else_a_rank_receives(run):
    run(on_rank_fp8_decode)


def constant_fp16_experts(device, experts, terms, unit):
    """Rank 0's one token chooses expert e for each of `terms`, which gives `terms[e] * unit`."""
    count = dist.get_world_size()
    options = {"ids": [[*range(len(terms))]], "dtype": torch.float16, "bias": "row"}
    shards = make_shards(device, (1, *[0] * count), (*experts, *[0] * count), **options)
    shards.whole.w2.zero_()
    shards.whole.weights.fill_(1)
    shards.whole.w2_bias.copy_(torch.tensor(terms)[:, None] * unit)
    return shards


def check_exact_sum(device, experts, terms, unit):
    shards = constant_fp16_experts(device, experts, terms, unit)
    for exchange in EXCHANGES:
        result = shards(exchange)
        assert (result == sum(terms) * unit).all(), (exchange, experts, terms, result)


def on_rank_large_parts(device):
    for top_k in range(3, 11):
        for held in range(1, top_k):
            # The largest part that rank 0 can have while each term and the sum fit.
            rising = min(held, top_k - held + 1)
            own = [1] * rising + [0] * (held - rising)
            others = [-1] * (rising - 1) + [0] * (top_k - held - rising + 1)
            check_exact_sum(device, (held, top_k - held), own + others, 49152.0)


@on("2 ranks", "4 ranks", "2 ranks on one card")
def test_an_fp16_part_is_finite_if_each_term_and_the_sum_are(run):
    run(on_rank_large_parts)


def on_rank_small_parts(device):
    # In units of the least fp16 number, a part keeps its bits if its divisor divides it.
    for held, part in {1: 1, 2: 2, 3: 4, 4: 4, 5: 4, 6: 4, 7: 2, 8: 1}.items():
        check_exact_sum(device, (held, 8 - held), [part] + [0] * 7, 2.0**-24)


@on("2 ranks")
def test_an_fp16_part_is_divided_by_no_more_than_it_needs(run):
    run(on_rank_small_parts)


def on_rank_out(device):
    shards = make_shards(device, TOKENS, EXPERTS)
    guarded = shards.own.new_out("col")
    for exchange, max_tokens in (("exact", None), ("fixed", 32)):
        assert shards(exchange, out=guarded.tensor, max_tokens=max_tokens) is guarded.tensor
        shards.check(guarded.take())


@everywhere
def test_out_and_spare_slots(run):
    run(on_rank_out)


def on_rank_subgroups(device):
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    parity = dist.get_rank() % 2
    whole = make_shards(device, TOKENS, EXPERTS, seed=parity).whole
    check(Shards(whole, [30, 6], [6, 7], groups[parity]))
    with pytest.raises(TypeError, match="group must be a ProcessGroup that this rank is in"):
        expert_parallel_moe(*whole.args, group=groups[1 - parity])


@on("4 ranks")
def test_subgroups(run):
    run(on_rank_subgroups)


def on_rank_gradients(device):
    shards = make_shards(device, TOKENS, EXPERTS)
    for exchange, name in itertools.product(EXCHANGES, ("hidden", "w2", "weights")):
        result = shards(exchange, **{name: getattr(shards.own, name).clone().requires_grad_()})
        shards.check(result.detach())
        with pytest.raises(RuntimeError, match="inference only"):
            result.sum().backward()
        with torch.inference_mode():
            assert torch.equal(shards(exchange), result)


@on("2 ranks")
def test_backward_raises(run):
    run(on_rank_gradients)


def on_rank_bad_arguments(device):
    shards = make_shards(device, TOKENS, EXPERTS)
    own = shards.own
    for error, message, changes in (
        (ValueError, r"at most max_tokens = 8 rows, got \d+", {"max_tokens": 8}),
        (ValueError, "max_tokens must be at least 1", {"max_tokens": 0}),
        (TypeError, "max_tokens must be an int", {"max_tokens": 32.0}),
        (ValueError, "topk_weights must have shape", {"weights": own.weights[:1]}),
        (TypeError, "topk_ids must have dtype", {"ids": own.ids.float()}),
        (TypeError, "w2 must have hidden's dtype", {"w2": own.w2.float()}),
        (TypeError, "hidden must be a tensor", {"hidden": None}),
        (ValueError, "activation must be one of", {"activation": "tanh"}),
        (ValueError, "unknown backend 'fast'", {"backend": "fast"}),
        (ValueError, "shares memory with hidden", {"out": own.hidden}),
    ):
        with raises_before_sending(error, message):
            shards("exact", **changes)
    shards("exact", weights_on_input=True)  # 1 equals it, and must not pass for a known call
    with raises_before_sending(TypeError, "weights_on_input must be a bool, got int"):
        expert_parallel_moe(*own.args, weights_on_input=1)


@on("2 ranks")
def test_bad_arguments_raise_before_anything_is_sent(run):
    run(on_rank_bad_arguments)


@contextlib.contextmanager
def raises_before_sending(error, message):
    unsent = mock.patch.object(dist, "all_to_all_single")
    with unsent as collective, pytest.raises(error, match=message):
        yield
    collective.assert_not_called()


def on_rank_refusals(device, checks):
    shards = make_shards(device, (9, 0, 1, 6), EXPERTS)
    forced = "backend 'cublas' cannot take fused_moe"  # it needs counts on the host

    def environment(backend):
        return mock.patch.dict(os.environ, GEMM_DISPATCH_BACKEND=backend)

    with mock.patch.dict(os.environ, GEMM_DISPATCH_CHECK=checks):
        for exchange in EXCHANGES:
            expected = shards(exchange)
            for scope, backend, error, message in (
                (contextlib.nullcontext(), "cublas", Refusal, forced),
                (use_backend("cublas"), None, Refusal, forced),
                (environment("cublas"), None, Refusal, forced),
                (environment("fast"), None, ValueError, "'fast' in GEMM_DISPATCH_BACKEND"),
                (batch_invariant(), "cublas", Refusal, forced),
            ):
                if dist.get_rank() == 1:  # the others are already waiting for its second try
                    with scope, raises_before_sending(error, message):
                        shards(exchange, backend=backend)
                assert torch.equal(shards(exchange), expected)


@on("2 ranks", "2 ranks on one card")
@pytest.mark.parametrize("checks", ["0", "1"])
def test_a_forced_backend_refuses_before_anything_is_sent_and_the_rank_can_retry(run, checks):
    run(on_rank_refusals, checks)


def on_rank_refusal_of_large_batches(device):
    def refusals(gemm):
        return ["too many rows"] if gemm.batch_invariant and gemm.rows > 1000 else []

    shards = make_shards(device, (1, 400), EXPERTS, sizes=(24, 8))
    with mock.patch.object(BACKENDS["torch"].families[0], "limits", refusals):
        for exchange in EXCHANGES:
            shards.check(shards(exchange))
            with batch_invariant(), raises_before_sending(Refusal, "always run on.*too many rows"):
                shards(exchange)


@on("2 ranks")
def test_batch_invariance_refuses_before_sending_what_the_other_ranks_could_bring(run):
    run(on_rank_refusal_of_large_batches)


def on_rank_disagreement(device):
    is_odd_one = dist.get_rank() == 1
    usual = make_shards(device, TOKENS, EXPERTS)
    for message, options in {
        "hidden size, got 64 on rank 0 and 32 on rank 1": {"sizes": (32, 32)},
        "top-k, got 3 on rank 0 and 2 on rank 1": {"top_k": 2},
        "dtype, got torch.bfloat16 on rank 0 and torch.float16": {"dtype": torch.float16},
        "activation, got silu on rank 0 and gelu on rank 1": {"activation": "gelu"},
    }.items():
        with pytest.raises(ValueError, match=message):
            (make_shards(device, TOKENS, EXPERTS, **options) if is_odd_one else usual)("exact")
    with pytest.raises(ValueError, match="weights_on_input, got False on rank 0 and True on"):
        usual("exact", weights_on_input=is_odd_one)
    with mock.patch.dict(os.environ, GEMM_DISPATCH_CHECK="1"):
        for other in (21, None):
            with pytest.raises(ValueError, match=f"max_tokens, got 20 on rank 0 and {other} on"):
                usual("fixed", max_tokens=other if is_odd_one else 20)
        with pytest.raises(ValueError, match="activation, got silu on rank 0 and gelu on rank 1"):
            usual("fixed", activation="gelu" if is_odd_one else "silu")
        check(usual)
        tanh = make_shards(device, TOKENS, EXPERTS, activation="gelu_tanh")
        for exchange in EXCHANGES:
            tanh.check(tanh(exchange, activation=["gelu_tanh", "gelu_pytorch_tanh"][is_odd_one]))


@on_cpus
def test_ranks_that_disagree_all_raise_and_can_carry_on(run):
    run(on_rank_disagreement)


def test_without_a_process_group():
    tensors = torch.ones(1, 8), torch.ones(1, 8, 8), torch.ones(1, 8, 4), torch.ones(1, 1)
    with pytest.raises(RuntimeError, match="needs a process group"):
        expert_parallel_moe(*tensors, torch.zeros(1, 1, dtype=torch.int32))


def on_rank_warm_or_cold(device, folder):
    shards, rank = make_shards(device, (8, 8), (4, 4)), dist.get_rank()
    with mock.patch.dict(os.environ, GEMM_DISPATCH_CACHE_DIR=str(folder / str(rank))):
        if rank == 0:
            job = model_jobs(Model("tiny", 8, 3, 64, 32), [16], "bfloat16", ep=2)[-1]
            timing = Timing(shards.whole.explain().kernel, 1, 1.0)
            entry = Entry((timing,), timing.kernel, 2.0)
            Store(Device.of(torch.device(device))).add(job.key, job.rows, entry)
        with mock.patch("gemm_dispatch.parallel.experts.fused_moe", wraps=fused_moe) as spy:
            forget_plans()
            check(shards)
        args, kwargs = spy.call_args
        source = explain(fused_moe, *args, **kwargs).source
    forget_tables()
    forget_plans()
    assert source == ["user table", "heuristic"][rank]


@on("2 ranks")
def test_one_rank_warm_one_cold(run, tmp_path):
    run(on_rank_warm_or_cold, tmp_path)


def on_rank_failure(exchange, fate):
    seconds = 2
    shards = make_shards("cpu", TOKENS, EXPERTS)
    dist.barrier()  # so that the short timeout has only to cover making the group
    shards.group = dist.new_group(timeout=datetime.timedelta(seconds=seconds))
    shards.check(shards(exchange))
    dist.barrier()
    if dist.get_rank() == 1:
        if fate == "stalls":
            time.sleep(2 * seconds)
            os.kill(os.getpid(), signal.SIGKILL)
        with mock.patch("gemm_dispatch.parallel.experts.fused_moe") as experts:
            experts.side_effect = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
            shards(exchange)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        shards(exchange)
    assert time.monotonic() - start < 1.75 * seconds


@pytest.mark.parametrize(
    ("count", "exchange", "fate"),
    [(4, "exact", "dies"), (2, "fixed", "dies"), (2, "exact", "stalls")],
)
def test_a_lost_rank_gives_the_others_an_error_within_the_timeout(count, exchange, fate):
    with Ranks(count) as ranks:
        assert ranks.errors(on_rank_failure, exchange, fate) == [None, DIED, None, None][:count]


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


def on_rank_manual(device):
    page = (ROOT / "docs" / "parallelism.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert all(name in code for name in ("expert_parallel_moe(", "all_reduce(", "graph.replay("))
    exec(compile(code, "docs/parallelism.md", "exec"), {})


@on("2 ranks", "nccl")
def test_the_code_in_the_manual_runs(run):
    run(on_rank_manual)
