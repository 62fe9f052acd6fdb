"""Saving a table among other users, links, locks and limits."""

import multiprocessing
import os
import stat
import tempfile
from pathlib import Path

import pytest
import torch

from gemm_dispatch import linear
from gemm_dispatch.dispatch.misses import misses_path
from gemm_dispatch.dispatch.table import table_paths
from gemm_dispatch.dispatch.table_file import Entry, TableError, Timing, read_table
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.problem import Device
from gemm_dispatch.tune import session, store, table_lock
from gemm_dispatch.tune.jobs import Job
from gemm_dispatch.tune.jobs.misses import read_misses
from gemm_dispatch.tune.store import Store
from gemm_dispatch.tune.team import Team

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and links")

CPU = Device.of(torch.device("cpu"))
ENTRY = Entry((Timing("torch/swapped", 1, 1.0),), "torch/direct", 2.0)
TEAM = 60_000


def key(n):
    return Key("group_gemm", "float32", 2, n, 64)


def save(n):
    Store(CPU).add(key(n), 8, ENTRY)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def path():
    return table_paths(CPU)["user table"]


@pytest.fixture
def private_umask():
    before = os.umask(0o077)
    yield
    os.umask(before)


def work_as(user, n):
    os.setgroups([TEAM])
    os.setgid(user)
    os.setuid(user)
    save(n)
    linear(torch.ones(1, 8), torch.ones(n, 8))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("folder_mode", [0o770, 0o2770, 0o777, 0o1777], ids=oct)
@pytest.mark.parametrize("has_old_lock", [False, True])
def test_two_users_take_turns(monkeypatch, private_umask, folder_mode, has_old_lock):
    if os.geteuid():
        pytest.skip("only root can be two users")
    save(1)  # imports what the users may not be able to read
    linear(torch.ones(1, 8), torch.ones(1, 8))
    monkeypatch.setenv("GEMM_DISPATCH_RECORD_MISSES", "1")
    with tempfile.TemporaryDirectory() as folder:  # pytest's are private
        os.chown(folder, 0, TEAM)
        Path(folder).chmod(folder_mode)
        monkeypatch.setenv("GEMM_DISPATCH_CACHE_DIR", folder)
        if has_old_lock:
            lock = table_paths(CPU)["user table"].with_suffix(".lock")
            lock.touch()
            lock.chmod(0o644)
        for turn in (2, 3, 4):
            user = multiprocessing.get_context("fork").Process(
                target=work_as, args=(TEAM + 1 + turn % 2, turn), daemon=True
            )
            user.start()
            user.join(60)
            assert user.exitcode == 0
        assert set(read_table(table_paths(CPU)["user table"])) == {str(key(n)) for n in (2, 3, 4)}
        assert [miss.n for miss, _ in read_misses(misses_path(CPU))[0]] == [2, 3, 4]
        assert not list(Path(folder).glob("*.tmp"))


@pytest.mark.parametrize(("folder_mode", "new"), [(0o755, 0o600), (0o775, 0o660), (0o777, 0o666)])
def test_new_files_are_as_shared_as_their_folder(
    path, monkeypatch, private_umask, folder_mode, new
):
    monkeypatch.setenv("GEMM_DISPATCH_RECORD_MISSES", "1")
    path.parent.chmod(folder_mode)
    save(1)
    linear(torch.ones(1, 8), torch.ones(1, 8))
    assert mode(path) == mode(misses_path(CPU)) == new


@pytest.mark.parametrize("chosen", [0o644, 0o640, 0o444], ids=oct)
def test_a_tables_mode_is_kept(path, private_umask, chosen):
    save(1)
    path.chmod(chosen)
    save(2)
    assert mode(path) == chosen and len(read_table(path)) == 2


def test_a_link_is_kept(path, tmp_path):
    path.symlink_to(tmp_path / "table.json")  # to nothing yet
    save(1)
    save(2)
    assert path.is_symlink() and len(read_table(tmp_path / "table.json")) == 2


def test_a_held_lock_gets_one_message_and_a_time_limit(path, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(table_lock, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(table_lock, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(Device, "current", lambda: CPU)
    monkeypatch.setattr(session, "tune", lambda *_: ENTRY)
    path.symlink_to(tmp_path / "table.json")
    own = Store(CPU)
    with table_lock.locked(tmp_path / "table.json"), pytest.raises(TableError, match="suspended"):
        session.Session(Team(), own).run([Job(key(1), 8)])
    assert capsys.readouterr().err.count("waiting up to") == 1
    own.save()
    assert set(read_table(path)) == {str(key(1))}


def test_a_save_beyond_the_size_limit_is_refused(path, monkeypatch):
    save(1)
    before = path.read_bytes()
    monkeypatch.setattr(store, "MAX_BYTES", len(before))
    with pytest.raises(TableError, match="would pass the limit"):
        save(2)
    assert path.read_bytes() == before
