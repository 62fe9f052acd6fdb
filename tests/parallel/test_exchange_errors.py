"""Bad calls, ranks that disagree, and ranks that are lost.

Each `on_rank_` function runs in every process.
"""

import contextlib
import datetime
import itertools
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import quantized_layer
from harness.groups import EXCHANGES, EXPERTS, TOKENS, check, on, on_cpus
from harness.ranks import DIED, Ranks
from harness.shards import make_shards

from gemm_dispatch import batch_invariant, use_backend
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch.resolver import Refusal
from gemm_dispatch.parallel import expert_parallel_moe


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
        (
            ValueError,
            "shares memory with hidden",
            {"out": own.hidden, "hidden": own.hidden[:1].expand_as(own.hidden)},
        ),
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
    forced = "backend 'cublas' cannot take fused_moe"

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


def on_rank_refusal_of_a_dtype(device):
    def refusals(gemm):
        return ["takes no fp32"] * (gemm.dtype == torch.float32)

    shards = make_shards(device, TOKENS, EXPERTS, sizes=(128, 128))
    shards.whole = quantized_layer(shards.whole, "mxfp4")  # which suit any dtype
    with mock.patch.object(BACKENDS["torch"].families[0], "limits", refusals):
        shards("exact", backend="torch")
        with raises_before_sending(Refusal, "takes no fp32"):
            shards("exact", backend="torch", hidden=shards.own.hidden.float())


@on("2 ranks")
def test_a_dtype_is_refused_before_sending_though_another_was_taken(run):
    run(on_rank_refusal_of_a_dtype)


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
