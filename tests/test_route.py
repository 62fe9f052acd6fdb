"""`route` against a float64 reference, and against transformers' own routers."""

import importlib

import pytest
import torch
from harness import capture
from harness.routes import DEEPSEEK, INF, NAN, RULES, assert_routes, case
from harness.versions import require_full_graphs, require_torch
from torch.autograd import forward_ad

from gemm_dispatch import route, use_backend
from gemm_dispatch.backends.steps.route import MAX_EXPERTS

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
# By name: experts, top_k, whether there is a correction bias, and the other options.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(device, logits, top_k, bias, options, backend=None):
    logits, bias = logits.to(device), bias if bias is None else bias.to(device)
    result = route(logits, top_k, correction_bias=bias, backend=backend, **options)
    assert_routes(result, logits, top_k, bias, options)


def spoil(logits):
    """Rows full of each special value, rows with a few, and a row with one finite logit."""
    specials = torch.tensor([NAN, -INF, INF], dtype=logits.dtype)
    logits[:3] = specials[:, None]
    logits[3:6, ::3] = specials[:, None]
    logits[6, :-1:2], logits[6, 1:-1:2] = NAN, -INF
    return logits


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", RULES)
def test_matches_float64(device, name, dtype):
    check(device, *case(name, 3 if RULES[name][0] > 256 else 37, dtype))


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("name", RULES)
def test_nan_and_infinite_logits_give_distinct_ids_in_range(device, name, backend):
    logits, *rest = case(name, 8)
    check(device, spoil(logits), *rest, backend)


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_scores_that_underflow_are_renormalised_to_one(device, scoring, backend):
    logits = torch.randn(5, 16) + torch.tensor([-90, -100, -104, -200, -600])[:, None]
    logits[:, 0] = 0  # a softmax's peak, which the bias keeps from being chosen
    bias = torch.arange(16.0)
    weights, _ = route(logits.to(device), 4, scoring=scoring, correction_bias=bias.to(device))
    torch.testing.assert_close(weights.sum(1).cpu(), torch.ones(5))
    check(device, logits, 4, bias, {"scoring": scoring}, backend)
    check(device, logits[:, 1:], 4, None, {"scoring": scoring}, backend)


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("name", ["qwen", "deepseek_v2", "deepseek_v3", "every_expert"])
def test_ties_go_to_the_lowest_id(device, name, backend):
    logits, top_k, bias, options = case(name, 9)
    zeros_of_both_signs = logits * 0
    bias = bias if bias is None else torch.zeros_like(bias)
    check(device, torch.cat([zeros_of_both_signs, logits.sign()]), top_k, bias, options, backend)


def test_saturated_scores_still_rank_by_logit(device):
    logits = torch.tensor([[-300.0, 40.0, -200.0, 50.0]], device=device)
    for scoring in ("softmax", "sigmoid"):
        assert route(logits, 4, scoring=scoring)[1].tolist() == [[3, 1, 2, 0]]


def test_a_bias_of_nan_or_minus_infinity_ranks_last(device):
    logits, top_k, bias, options = case("whole_groups", 5)
    bias[:4], bias[4:9], bias[9] = NAN, -INF, INF
    check(device, logits, top_k, bias, options)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_any_strides_and_bias_dtype(device, dtype):
    storage = torch.randn(50, 50).to(device, dtype)
    for logits in (storage[1:8, 1:49:2], storage.T[:7, 3:27], storage[:1, :24].expand(7, 24)):
        check(device, logits, 4, storage[2:26, 5], DEEPSEEK)
    check(device, storage[:7, :24].bfloat16(), 4, storage[2:26, 5], DEEPSEEK)


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0), (0, 0)])
def test_empty_results(device, tokens, top_k):
    for result in route(torch.zeros(tokens, 24, device=device), top_k, **DEEPSEEK):
        assert result.shape == (tokens, top_k)


def test_the_kernel_matches_torch_on_a_long_batch(cuda):
    logits = torch.randn(70_000, 128, device=cuda, dtype=torch.bfloat16)
    ours = route(logits, 8, backend="hgemm")
    torch.testing.assert_close(ours, route(logits, 8, backend="torch"))
    assert all(map(torch.equal, ours, route(logits, 8)))


@pytest.mark.parametrize("name", ["deepseek_v3", "past_the_kernel"])
def test_a_graph_replays_with_new_logits(cuda, name):
    logits, top_k, bias, options = case(name, 3)
    logits, bias = logits.to(cuda), bias if bias is None else bias.to(cuda)
    route(logits, top_k, correction_bias=bias, **options)
    graph, result = capture(lambda: route(logits, top_k, correction_bias=bias, **options))
    logits.copy_(case(name, 3)[0])
    graph.replay()
    assert_routes(result, logits, top_k, bias, options)


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", ["qwen", "deepseek_v3", "every_expert", "groups_of_one"])
def test_the_kernel_stays_inside_its_tensors(cuda, name):
    logits, *rest = case(name, 8, torch.bfloat16)
    check(cuda, spoil(logits), *rest, backend="hgemm")


def test_one_compilation_serves_every_size(device):
    torch.compiler.reset()

    require_full_graphs()

    @torch._dynamo.config.patch(error_on_recompile=True)
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def compiled(logits, top_k, bias):
        return route(logits, top_k, correction_bias=bias, **DEEPSEEK)

    for tokens in (3, 50, 17):
        logits, top_k, bias, options = case("deepseek_v3", tokens)
        result = compiled(logits.to(device), top_k, bias.to(device))
        assert_routes(result, logits, top_k, bias, options)


def test_the_registered_op_is_consistent(device):
    logits = torch.randn(24, 5, device=device).T
    arguments = logits, None, 4, "sigmoid", True, 8, 4, 2.5, None
    require_torch("2.4", "opcheck")
    torch.library.opcheck(torch.ops.gemm_dispatch.route, arguments)


def test_meta_tensors():
    weights, ids = route(torch.empty(5, 24, device="meta"), 3, **DEEPSEEK)
    assert weights.is_meta and weights.shape == ids.shape == (5, 3)


def test_gradients_are_refused():
    logits = torch.randn(3, 8, requires_grad=True)
    result = route(logits, 2)
    assert_routes(result, logits.detach(), 2, None, {})
    with pytest.raises(RuntimeError, match="inference only"):
        result[0].sum().backward()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="inference only"):
        route(forward_ad.make_dual(logits.detach(), torch.ones(3, 8)), 2)


def test_a_forced_backend_never_falls_back(device):
    logits = torch.zeros(1, MAX_EXPERTS + 1, device=device)
    with use_backend("hgemm"), pytest.raises(ValueError, match="'hgemm' cannot take route"):
        route(logits, 2)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": None}, TypeError, "logits must be a tensor"),
        ({"logits": [[1.0]]}, TypeError, "logits must be a tensor"),
        ({"logits": torch.zeros(8)}, ValueError, r"logits must have shape \[T, E\]"),
        ({"logits": torch.zeros(2, 8, dtype=torch.int32)}, TypeError, "logits must have one of"),
        ({"top_k": 9}, ValueError, "top_k must be from 0 to the 8 experts"),
        ({"top_k": -1}, ValueError, "top_k must be from 0"),
        ({"top_k": [2]}, TypeError, "top_k must be an int"),
        ({"top_k": 3, "groups": 4, "top_groups": 1}, ValueError, "the 2 experts"),
        ({"scoring": "tanh"}, ValueError, "scoring must be one of softmax, sigmoid"),
        ({"renormalize": "no"}, TypeError, "renormalize must be a bool"),
        ({"groups": 3}, ValueError, "groups must divide logits' E = 8"),
        ({"groups": 0}, ValueError, "groups must divide"),
        ({"groups": 2, "top_groups": 3}, ValueError, "top_groups must be from 1"),
        ({"scale": "2"}, TypeError, "scale must be a number"),
        ({"correction_bias": torch.zeros(7)}, ValueError, "correction_bias must have shape"),
        ({"correction_bias": torch.zeros(8).long()}, TypeError, "correction_bias must have one"),
        ({"correction_bias": torch.zeros(8, device="meta")}, ValueError, "logits' device"),
        ({"backend": "fast"}, ValueError, "unknown backend"),
        ({"backend": 1}, TypeError, "backend must be a name"),
    ],
)
def test_bad_arguments_are_named(change, error, message, requires_grad):
    with pytest.raises(error, match=message):
        route(**{"logits": torch.zeros(2, 8, requires_grad=requires_grad), "top_k": 2} | change)


@pytest.mark.parametrize(
    ("family", "router_class", "settings", "options"),
    [
        ("mixtral", "MixtralTopKRouter", {}, {}),
        ("gpt_oss", "GptOssTopKRouter", {}, {}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": True}, {}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": False}, {"renormalize": False}),
        ("deepseek_v3", "DeepseekV3TopkRouter", {}, DEEPSEEK),
    ],
)
@torch.no_grad()
def test_matches_the_routers_of_transformers(device, family, router_class, settings, options):
    config = pytest.importorskip("transformers").AutoConfig.for_model(family, **settings)
    config.hidden_size = 32
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    router = getattr(module, router_class)(config)
    for tensor in router.state_dict().values():
        tensor.normal_(std=0.25)
    logits, weights, ids = router(torch.randn(50, 32))

    bias = getattr(router.to(device), "e_score_correction_bias", None)
    ours = route(logits.to(device), config.num_experts_per_tok, correction_bias=bias, **options)
    torch.testing.assert_close(
        torch.zeros_like(logits).scatter(1, ours[1].long().cpu(), ours[0].cpu()),
        torch.zeros_like(logits).scatter(1, ids, weights),
    )
