"""What the `mma` backend offers and chooses, on cards that need not be present."""

from pathlib import Path

import pytest
import torch
from harness import FORMATS, choose, make_layer, quantized_layer
from harness.cards import A10, A100, B200, H100, H200, L40S, RTX_4090, RTX_5090, present
from harness.shipped import problem_for
from harness.small_calls import CPU

from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.cards import multiprocessor_of
from gemm_dispatch.backends.mma import tiles
from gemm_dispatch.dispatch.candidates import automatic_candidates, candidates_of
from gemm_dispatch.dispatch.explanation import explain_problem
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.table_file import Entry, Timing
from gemm_dispatch.dispatch.table_key import key_of
from gemm_dispatch.tune.store import Store

SHARED_KB = {A100: 163, A10: 99, L40S: 99, RTX_4090: 99, H100: 227, B200: 227, RTX_5090: 99}
GEMM = "group_gemm bfloat16 E=128 N=1536 K=2048"
LAYER = "fused_moe bfloat16 E=128 top=8 H=2048 I=768"
GEMMS = [GEMM, f"{GEMM} w:mxfp4", f"{GEMM} w:bf12", f"{GEMM} x:fp8_block w:fp8_block"]
LAYERS = [LAYER, f"{LAYER} w13:mxfp4 w2:mxfp4", f"{LAYER} w13:fp8_block w2:fp8_block"]

on_each_card = pytest.mark.parametrize("card", SHARED_KB, ids=lambda card: card.name)


@pytest.fixture(autouse=True)
def every_backend(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("gemv", "mma", "cutlass", "hgemm"):
        monkeypatch.setitem(BACKENDS, name, present(BACKENDS[name]))
    for name in ("hopper", "cublas"):
        monkeypatch.setattr(BACKENDS[name], "missing", lambda device: "not built")


def untuned(card):
    return card._replace(name=f"{card.name}, with no table")


def offered(problem):
    return candidates_of([BACKENDS["mma"]], problem)


def offered_tiles(problem):
    return [each.family.variants(problem)[each.name] for each in offered(problem)]


def test_every_line_of_the_tile_list_is_offered_under_a_name_of_its_own():
    text = Path(tiles.__file__).with_name("tiles.def").read_text()
    found = {tile for key in GEMMS for tile in offered_tiles(problem_for(key, 64, H100))}
    assert len(found) == text.count("TILE(") > 0


@on_each_card
@pytest.mark.parametrize("key", GEMMS)
def test_a_card_is_offered_the_tiles_that_it_has_room_for(card, key):
    every, own = (offered_tiles(problem_for(key, 64, each)) for each in (H100, card))
    assert set(own) == {tile for tile in every if tile.kilobytes <= SHARED_KB[card]}
    assert len(own) >= 2


@on_each_card
@pytest.mark.parametrize("key", GEMMS)
def test_short_tiles_suit_small_groups_and_tall_ones_large(card, key):
    def estimates(rows):
        problem = problem_for(key, rows, card)
        heights = [tile.rows for tile in offered_tiles(problem)]
        return dict(zip(heights, (each.estimate_us for each in offered(problem)), strict=True))

    small, large = estimates(256), estimates(65536)
    # 99 KB hold one block of the shortest 4-bit tile, and two of the next.
    short = 32 if SHARED_KB[card] == 99 and "mxfp4" in key else min(small)
    assert min(us for rows, us in small.items() if rows <= short) < 1.02 * min(small.values())
    assert min(large, key=large.get) >= 64


@on_each_card
@pytest.mark.parametrize("key", LAYERS)
def test_a_large_layer_is_fused(card, key):
    assert offered(problem_for(key, 32768, card))[0].family.kind == "sorted"


def test_estimates_follow_the_card():
    def us(rows, card):
        return offered(problem_for(GEMM, rows, card))[0].estimate_us

    slow_memory = L40S._replace(memory_bytes_per_us=L40S.memory_bytes_per_us / 2)
    assert us(256, slow_memory) > 1.8 * us(256, L40S)
    assert us(2**18, L40S._replace(multiprocessors=71)) > 1.8 * us(2**18, L40S)
    assert us(2**18, L40S._replace(name=RTX_4090.name)) > 1.6 * us(2**18, L40S)


def test_a_newer_card_is_taken_for_the_last_known_before_it():
    assert multiprocessor_of(B200._replace(capability=(10, 3))) == multiprocessor_of(B200)
    assert multiprocessor_of(B200._replace(capability=(13, 0))).kilobytes == 99


def kinds_of(format, hidden, intermediate, dtype=torch.bfloat16, **options):
    case = make_layer(CPU, choose(9, 2, 3), 3, hidden, intermediate, dtype, **options)
    problem = (quantized_layer(case, format) if format else case).problem().but(device=A100)
    return {candidate.family.kind for candidate in offered(problem)}


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_a_shard_of_gpt_oss_is_fused_whatever_its_alignment(format):
    assert "sorted" in kinds_of(format, 288, 360, activation="swiglu_oai")


def test_layers_that_its_epilogue_cannot_activate_are_composed():
    assert kinds_of("int8", 160, 96) == {"sorted", "composed"}
    assert kinds_of("int8", 160, 96, torch.float32) == {"composed"}
    assert kinds_of(None, 160, 37) == kinds_of(None, 160, 96, w="col") == {"composed"}
    assert kinds_of("int4", 160, 360) == {"composed"}


@on_each_card
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("key", [*GEMMS[1:], *LAYERS])
def test_without_hopper_it_gets_large_layers_and_quantised_gemms(card, key, batch_invariant):
    problem = problem_for(key, 32768, untuned(card))
    assert resolve(problem.but(batch_invariant=batch_invariant)).candidate.backend.name == "mma"


@on_each_card
@pytest.mark.parametrize("key", LAYERS)
def test_one_token_stays_with_gemv(card, key):
    problem = problem_for(key, 8, untuned(card))
    assert resolve(problem).candidate.backend.name == "gemv"


@pytest.mark.parametrize("rows", [8, 64, 512, 4096, 65536])
@pytest.mark.parametrize("key", [*GEMMS, *LAYERS])
def test_it_takes_nothing_that_hopper_can_run(monkeypatch, key, rows):
    monkeypatch.setitem(BACKENDS, "hopper", present(BACKENDS["hopper"]))
    problem = problem_for(key, rows, untuned(H100))
    assert resolve(problem).candidate.backend.name in ("hopper", "gemv")
    assert "since hopper takes this call" in explain_problem(problem, None).backends["mma"]


@pytest.mark.parametrize("rows", [512, 32768])
def test_it_takes_what_hopper_refuses(monkeypatch, rows):
    monkeypatch.setitem(BACKENDS, "hopper", present(BACKENDS["hopper"]))
    key = "fused_moe bfloat16 E=32 top=4 H=2880 I=360 w13:fp8 w2:fp8 align=8"
    problem = problem_for(key, rows, H100)
    assert resolve(problem).candidate.kernel.startswith("mma/sorted")


def test_it_refuses_rows_whose_distance_overflows():
    problem = problem_for(GEMM, 64, A100)
    assert offered(problem.but(x=problem.x._replace(row=2**31 - 8)))
    assert not offered(problem.but(x=problem.x._replace(row=2**31)))


@pytest.mark.parametrize("tokens", [2048, 8192])
def test_wide_experts_with_little_to_fuse_stay_with_cutlass(tokens):
    problem = problem_for("fused_moe bfloat16 E=8 top=2 H=4096 I=14336", 2 * tokens, untuned(H200))
    assert resolve(problem).candidate.backend.name == "cutlass"


def test_an_entry_timed_on_what_hopper_refuses_does_not_serve_what_it_takes(monkeypatch):
    monkeypatch.setitem(BACKENDS, "hopper", present(BACKENDS["hopper"]))
    card = untuned(H100)
    refused = problem_for("fused_moe bfloat16 E=32 top=4 H=2880 I=384", 4096, card)
    taken = refused.but(x=refused.x._replace(alignment=8))
    refused = taken.but(w2=taken.w2._replace(alignment=8))
    assert key_of(taken) == key_of(refused)
    ranked = [each for each in automatic_candidates(refused) if each.backend.name != "hgemm"]
    timings = tuple(Timing(each.kernel, each.revision(refused), 1) for each in ranked)
    Store(card).add(key_of(refused), refused.rows, Entry(timings, timings[0].kernel, 1))
    assert resolve(refused).match and resolve(taken).candidate.backend.name == "hopper"
