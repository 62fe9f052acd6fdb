"""The tuners that `torchrun` started, among which the jobs are divided."""

from __future__ import annotations

import itertools
import os
import pickle
import time
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch

from gemm_dispatch.problem import Device

_Item = TypeVar("_Item")
_POLL_SECONDS = 0.05


class Team:
    """The ranks that have this model of card, and so one table. Without `torchrun`, just this one.

    They talk through `torchrun`'s store. A process group would give up on a rank that is slow.
    """

    def __init__(self) -> None:
        self._store: Any = None
        self._rank, self._ranks, self._rounds = 0, 1, itertools.count()
        has_own_device = True
        if "TORCHELASTIC_RUN_ID" in os.environ:
            dist: Any = torch.distributed  # its types leave out the stores
            store, self._rank, self._ranks = next(dist.rendezvous("env://"))
            attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
            self._store = dist.PrefixStore(f"gemm_dispatch.tune/{attempt}", store)
            has_own_device = _take_a_card(int(os.environ["LOCAL_RANK"]))
        self.device = Device.current()
        everyone = self._gather((self.device.name, has_own_device))
        self._members = [r for r, (name, _) in enumerate(everyone) if name == self.device.name]
        self._workers = [rank for rank in self._members if everyone[rank][1]]

    @property
    def leads(self) -> bool:
        """Whether this rank speaks for the team."""
        return self._rank == self._members[0]

    def __str__(self) -> str:
        if len(self._members) == 1:
            return self.device.name
        idle = len(self._members) - len(self._workers)
        note = f" ({idle} with no card of their own stay idle)" if idle else ""
        return f"{self.device.name}, {len(self._members)} ranks{note}"

    def pool(self, items: Iterable[_Item]) -> list[_Item]:
        """Every member's items, in rank order. Every rank must call it."""
        everyone = self._gather(list(items))
        return [item for rank in self._members for item in everyone[rank]]

    def share(self, items: Sequence[_Item]) -> Sequence[_Item]:
        """This rank's part of what every member passes."""
        if self._rank not in self._workers:
            return []
        return items[self._workers.index(self._rank) :: len(self._workers)]

    def _gather(self, own: _Item) -> list[_Item]:
        if self._store is None:
            return [own]
        turn = next(self._rounds)
        self._store.set(f"{turn}/{self._rank}", pickle.dumps(own))
        self._meet(f"{turn}/written", waits=True)
        everyone = [pickle.loads(self._store.get(f"{turn}/{rank}")) for rank in range(self._ranks)]
        self._meet(f"{turn}/read", waits=self._rank == 0)  # it may host the store
        return everyone

    def _meet(self, key: str, waits: bool) -> None:
        """Polls, so that Ctrl-C works. If a rank dies, `torchrun` ends the others."""
        arrived = self._store.add(key, 1)
        while waits and arrived < self._ranks:
            time.sleep(_POLL_SECONDS)
            arrived = self._store.add(key, 0)


def _take_a_card(local_rank: int) -> bool:
    """False if an earlier rank has it too: the two would spoil each other's times."""
    if not torch.cuda.is_available():
        return True
    cards = torch.cuda.device_count()
    torch.cuda.set_device(local_rank % cards)
    return local_rank < cards
