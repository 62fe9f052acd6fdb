"""Markers, device fixtures, and an environment that no user setting or table leaks into."""

import os
import re
import tempfile

import pytest
import torch

pytest.register_assert_rewrite("harness")

from harness import kernels  # noqa: E402

from gemm_dispatch.dispatch.plans import forget_plans  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--kernels",
        metavar="REGEX",
        default="",
        help="try only the candidates whose backend/name starts with a match, "
        "such as 'gemv|hopper' or '(?!cutlass)'",
    )
    parser.addoption("--cases", type=int, default=100, help="random cases in test_properties.py")
    parser.addoption("--calls", type=int, default=2000, help="calls in test_memory_growth.py")


def pytest_configure(config):
    # Inductor has nothing to generate here, and its pool of workers can hang on exit.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    config.addinivalue_line("markers", "gpu: runs on a CUDA device, and skips without one")
    config.addinivalue_line("markers", "sanitizer: every kernel, briefly, for compute-sanitizer")
    config.addinivalue_line("filterwarnings", "ignore:`torch.jit.script")  # inside torch
    kernels.selection = re.compile(config.getoption("kernels"))


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_terminal_summary(terminalreporter):
    if kernels.trials:
        terminalreporter.section("candidate kernels")
    for (device, name), count in sorted(kernels.trials.items()):
        failed = kernels.failures[device, name]
        terminalreporter.line(f"{device:<5}{name:<48}{count:>5} trials {failed:>5} failed")


@pytest.fixture(autouse=True, scope="session")
def no_user_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GEMM_DISPATCH_")]:
            patch.delenv(name)
        patch.setenv("GEMM_DISPATCH_CACHE_DIR", str(tmp_path_factory.mktemp("tables")))
        yield


@pytest.fixture(autouse=True)
def no_tables_or_plans_from_other_tests(monkeypatch, tmp_path_factory):
    # Not a numbered folder, since making one lists all the others.
    folder = tempfile.mkdtemp(prefix="tables", dir=tmp_path_factory.getbasetemp())
    monkeypatch.setenv("GEMM_DISPATCH_CACHE_DIR", folder)
    forget_plans()


@pytest.fixture(autouse=True)
def stop_once_the_card_has_faulted(request):
    yield
    if request.node.get_closest_marker("gpu") and not kernels.card_is_usable():
        request.session.shouldfail = "CUDA is unusable after a fault; --kernels skips its cause"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def cuda():
    return torch.device("cuda")


@pytest.fixture
def green_context(cuda):
    module = pytest.importorskip("torch.cuda.green_contexts")
    torch.zeros(1, device=cuda)
    return module.GreenContext.create(16, torch.cuda.current_device())


@pytest.fixture
def card_to_itself(request):
    """For a test that fills the card, or measures its memory or its time."""
    if request.node.get_closest_marker("gpu") and os.environ.get("PYTEST_XDIST_WORKER"):
        pytest.skip("needs the card to itself, and so a run without -n")
