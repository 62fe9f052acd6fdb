"""`fused_moe` on a GPU: streams, graphs, overlapping launches and scratch."""

import pytest
import torch
from harness import capture, choose, every_kernel, hold_stream, make_layer, poison, quantized_layer
from harness.ordering import SYNCING, SlowCopy, check_back_to_back, returns_while_the_stream_is_busy
from harness.scratch import MIB, bytes_beyond_the_result

from gemm_dispatch.backends.layer.chunks import CHUNK_PAIRS


def layer_case(device, tokens, seed=0):
    ids = choose(tokens, 8, 12, seed=seed)
    return make_layer(device, ids, 12, 128, 64, torch.float16, bias="row", seed=seed)


@pytest.mark.parametrize("tokens", [4, 300])
def test_a_call_never_waits_for_the_device(cuda, tokens):
    case = layer_case(cuda, tokens)
    for kernel in every_kernel(case.problem(), without=SYNCING):
        with kernel:
            case()
            assert any(returns_while_the_stream_is_busy(case) for _ in range(8))


@pytest.mark.parametrize("tokens", [4, 300])
def test_graph_replay_of_a_shape_first_seen_in_the_capture(cuda, tokens):
    case, larger = layer_case(cuda, tokens), layer_case(cuda, 1000)
    routings = choose(tokens, 8, 12, skew=2), choose(tokens, 8, 40), torch.full((tokens, 8), -1)
    replays = [case.but(ids=ids.to(cuda)) for ids in routings]
    for kernel in every_kernel(case.problem(), without=SYNCING):
        with kernel:
            graph, result = capture(case)
            larger(backend="hgemm")
            for replay in replays:
                case.ids.copy_(replay.ids)
                poison(result)
                graph.replay()
                replay.check(result)


@pytest.mark.parametrize("tokens", [4, 300])
def test_two_streams_share_no_scratch(cuda, tokens):
    ready = [layer_case(cuda, tokens, seed) for seed in range(2)]
    late = [case.but(hidden=case.hidden.clone()) for case in ready]
    streams = [torch.cuda.Stream() for _ in ready]
    for kernel in every_kernel(late[0].problem(), without=SYNCING):
        with kernel:
            results = []
            for case in late:
                poison(case.hidden)
            late[0]()
            torch.cuda.synchronize()
            hold_stream(1)
            for stream in streams:
                stream.wait_stream(torch.cuda.current_stream())
            for stream, source, case in zip(streams, ready, late, strict=True):
                with torch.cuda.stream(stream):
                    case.hidden.copy_(source.hidden)
                    results.append(case())
            torch.cuda.synchronize()
            for case, result in zip(ready, results, strict=True):
                case.check(result)


def test_wrong_device(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case = layer_case(torch.device("cuda", 1), 4)
    for kernel in every_kernel(case.problem()):
        with kernel, torch.cuda.device(0):
            case.check(case())
            assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    "written, tokens",
    [("hidden", 4), ("w13", 4), ("ids", 4), ("weights", 4), ("ids", 96), ("ids", 300)],
)
def test_the_previous_kernel_may_write_any_input(cuda, written, tokens):
    case = layer_case(cuda, tokens)
    case.weights.copy_(case.weights.bfloat16())  # so that both halves of each are finite as fp16
    case.check(case())
    target = getattr(case, written)
    write = SlowCopy(target.clone().view(-1), target.view(-1))

    def chain():
        write()
        return case()

    check_back_to_back(case, lambda: poison(target), chain)


@pytest.mark.parametrize("tokens", [4, 300])
@pytest.mark.parametrize("written", ["hidden", "ids"])
def test_quantising_beside_the_sort_waits_for_both(cuda, written, tokens):
    case = quantized_layer(layer_case(cuda, tokens), "fp8_block")
    case.check(case())
    target = getattr(case, written)
    write = SlowCopy(target.clone().view(-1), target.view(-1))
    check_back_to_back(case, lambda: poison(target), lambda: (write(), case())[1])


@pytest.mark.parametrize(
    ("tokens", "format"), [(4, None), (96, None), (96, "fp8_block"), (300, "fp8_block")]
)
def test_layers_back_to_back(cuda, tokens, format):
    """The second reads what the first wrote, and the allocator hands it the same scratch."""
    first, second = (layer_case(cuda, tokens, seed) for seed in range(2))
    if format:
        first, second = (quantized_layer(case, format) for case in (first, second))
        first.hidden.normal_(std=0.5)  # or the second layer would overflow
    for kernel in every_kernel(first.problem(), without=SYNCING):
        with kernel:
            between = first()
            torch.cuda.synchronize()
            expected = second.but(hidden=between)()
            graph, result = capture(lambda: second.but(hidden=first())())
            for _ in range(2):
                poison(result)
                graph.replay()
                assert torch.equal(result, expected)


def test_scratch_is_bounded_however_long_the_batch(cuda):
    experts, hidden, intermediate = 8, 64, 32
    ids = choose(3 * CHUNK_PAIRS // 4 - 1, 4, experts)
    case = make_layer(cuda, ids, experts, hidden, intermediate)
    for kernel in every_kernel(case.problem(), without=SYNCING):
        with kernel:
            case.check(case())
            bound = CHUNK_PAIRS * (2 * (hidden + 3 * intermediate) + 8)
            assert bytes_beyond_the_result(case) < bound + MIB


@pytest.mark.parametrize("w", ["row_slice", "col"])
def test_weights_are_not_copied(cuda, w):
    case = make_layer(cuda, [[0]], 1, 2048, 1024, w=w)
    for kernel in every_kernel(case.problem(), without=SYNCING):
        with kernel:
            assert bytes_beyond_the_result(case) < case.w2.nbytes / 2
