"""Tables shared between processes."""

import json
import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist

from gemm_dispatch import explain, group_gemm
from gemm_dispatch.dispatch.candidates import candidate_named
from gemm_dispatch.dispatch.table import table_paths
from gemm_dispatch.dispatch.table_file import Entry, Timing, read_table
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.problem import Device, Problem
from gemm_dispatch.tune import rewrite
from gemm_dispatch.tune.store import Store

CPU = Device.of(torch.device("cpu"))
REVISION = candidate_named("torch/swapped", Problem).family.revision([None])
ENTRY = Entry((Timing("torch/swapped", REVISION, 1.0),), "torch/direct", 2.0)


def key(n):
    return Key("group_gemm", "float32", 2, n, 64)


def exit_codes(method, target, each_arguments):
    context = multiprocessing.get_context(method)
    processes = [context.Process(target=target, args=args, daemon=True) for args in each_arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def die_mid_write(file, content):
    os.write(file.fileno(), content[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)


def writer(index, start):
    own = Store(CPU)
    start.wait()
    for step in range(10):
        if (index, step) == (0, 5):
            rewrite._write_durably = die_mid_write
        own.add(key(100 * index + step), 8, ENTRY)
        own.save()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")  # the writers use no torch
def test_writers_racing():
    start = multiprocessing.get_context("fork").Barrier(8)
    codes = exit_codes("fork", writer, [(index, start) for index in range(8)])
    assert codes == [-signal.SIGKILL] + [0] * 7
    finished = {100 * index + step for index in range(8) for step in range(10 if index else 5)}
    assert set(read_table(table_paths(CPU)["user table"])) == {str(key(n)) for n in finished}
    assert not list(Store(CPU).path.parent.glob("*.tmp"))


def test_a_merge_keeps_what_later_versions_wrote():
    path = table_paths(CPU)["user table"]
    later = {"later_op int4 E=1": {"8": ENTRY.to_json() | {"later_field": [1]}}}
    path.write_text(json.dumps({"format": 1, "entries": later}))
    Store(CPU).add(key(64), 7, ENTRY)
    assert read_table(path) == later | {str(key(64)): {"8": ENTRY.to_json()}}


def rank_main(rank, folder, rendezvous, source):
    os.environ["GEMM_DISPATCH_CACHE_DIR"] = str(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=2)
    arguments = torch.ones(8, 64), torch.ones(2, 64, 64), [3, 5]
    out = group_gemm(*arguments)
    dist.all_reduce(out)
    dist.destroy_process_group()
    assert out.eq(128).all()
    assert explain(group_gemm, *arguments).source == source


def test_one_rank_warm_one_cold(tmp_path):
    warm = Store(CPU)
    warm.add(key(64), 8, ENTRY)
    ranks = [
        (0, warm.path.parent, tmp_path / "rendezvous", "user table"),
        (1, tmp_path / "cold", tmp_path / "rendezvous", "heuristic"),
    ]
    assert exit_codes("spawn", rank_main, ranks) == [0, 0]
