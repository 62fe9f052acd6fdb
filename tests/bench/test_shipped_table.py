"""What the shipped tables cover, and the command that writes them."""

import pytest
from harness.cards import H100, H200

from benchmarks import shipped_table
from gemm_dispatch.dispatch import table
from gemm_dispatch.dispatch.table_file import Entry, TableError, Timing, read_table
from gemm_dispatch.dispatch.table_key import Key, bucket
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.jobs import Job

SMALL = Key("group_gemm", "bfloat16", 4, 64, 64)


@pytest.mark.parametrize("card", [H100, H200], ids=lambda card: card.name)
def test_a_shipped_table_has_the_listed_entries_and_stays_small(card):
    path = table.table_paths(card)["shipped table"]
    stored = {(key, int(rows)) for key, buckets in read_table(path).items() for rows in buckets}
    assert stored == {(str(job.key), bucket(job.rows)) for job in shipped_table.jobs(card)}
    assert path.stat().st_size < 700_000


def test_trimming_keeps_what_a_call_could_get():
    names = ["a/1", "a/2", "a/3", "a/4", "b/1", "a/5", "b/2"]
    entry = Entry(tuple(Timing(name, 1, 1.0 + at) for at, name in enumerate(names)), "a/5", 9.0)
    kept = [timing.kernel for timing in shipped_table.trimmed(entry).timings]
    assert kept == ["a/1", "a/2", "a/3", "b/1", "a/5"]


def test_it_writes_only_what_is_listed_and_only_when_all_is_tuned(monkeypatch, tmp_path):
    monkeypatch.setattr(table, "SHIPPED_FOLDER", tmp_path)
    device = Device.current()
    shipped = table.table_paths(device)["shipped table"]
    for sizes in ([8, 16], [16]):
        monkeypatch.setattr(shipped_table, "jobs", lambda _, s=sizes: [Job(SMALL, n) for n in s])
        assert shipped_table.main([]) == 0
        assert [*map(int, read_table(shipped)[str(SMALL)])] == sizes

    with pytest.raises(TableError, match=r"has no entry for .* at 32 rows"):
        shipped_table.ship(device, [Job(SMALL, 8), Job(SMALL, 32)])
    assert [*read_table(shipped)[str(SMALL)]] == ["16"]
