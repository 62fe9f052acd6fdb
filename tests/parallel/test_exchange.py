"""What `expert_parallel_moe` computes and sends.

Each `on_rank_` function runs in every process.
"""

import os
import random
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import FORMATS, choose, quantized_layer
from harness.groups import EXCHANGES, EXPERTS, TOKENS, check, everywhere, on, on_cpus
from harness.ranks import ROOT
from harness.shards import Shards, make_shards

from gemm_dispatch import explain, fused_moe
from gemm_dispatch.activations import ACTIVATIONS
from gemm_dispatch.dispatch.plans import forget_plans
from gemm_dispatch.dispatch.table import forget_tables
from gemm_dispatch.dispatch.table_file import Entry, Timing
from gemm_dispatch.parallel import expert_parallel_moe
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.jobs.models import model_jobs
from gemm_dispatch.tune.jobs.presets import Model
from gemm_dispatch.tune.store import Store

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
        hidden = shards.own.hidden.clone()
        assert shards(exchange, hidden=hidden, out=hidden, max_tokens=max_tokens) is hidden
        shards.check(hidden)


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


def on_rank_manual(device):
    page = (ROOT / "docs" / "parallelism.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert all(name in code for name in ("expert_parallel_moe(", "all_reduce(", "graph.replay("))
    exec(compile(code, "docs/parallelism.md", "exec"), {})


@on("2 ranks", "nccl")
def test_the_code_in_the_manual_runs(run):
    run(on_rank_manual)
