import contextlib

import pytest
from harness.groups import GROUPS
from harness.ranks import Ranks


@pytest.fixture(scope="module")
def group_named():
    groups = {name: Ranks(*group[1:]) for name, group in GROUPS.items()}
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(ranks) for name, ranks in groups.items()}


@pytest.fixture
def run(request, group_named):
    device = GROUPS[request.param][0]
    return lambda function, *args: group_named[request.param](function, device, *args)
