"""Checks every entry of a heat, then times those that are right, side by side."""

from __future__ import annotations

import functools
import gc
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from benchmarks import new_sizes
from benchmarks.cases import Case, Heat
from benchmarks.entry import Bound, Entry, reason
from benchmarks.floor import Peak, floor_us
from benchmarks.lineup import Lineup, calls_of, workload_of
from benchmarks.records import CANDIDATE, OURS, UNQUANTIZED, Record
from gemm_dispatch.dispatch.table_key import AnyKey
from gemm_dispatch.tune.host_memory import host_memory_limit, is_out_of_memory
from gemm_dispatch.tune.timer import Call, measure
from gemm_dispatch.tune.workloads.base import Operands, Workload
from gemm_dispatch.tune.workloads.reference import Reference, poison

FAULT = "GPU fault"
_HOST_CALLS_PER_LAP = 300


class Fault(Exception):
    """A kernel has left the CUDA context unusable, which only a new process can mend."""

    def __init__(self, record: Record) -> None:
        super().__init__(f"{record.name} on {record.case}: {record.error}")
        self.record = record


@dataclass
class _Runner:
    record: Record
    calls: list[Call] = field(default_factory=list)
    """Empty when its record has an error."""
    eager: bool = False


@dataclass
class Track:
    device: torch.device
    lineup: Lineup
    rounds: int = 7
    peak: Peak | None = None
    faulted: Collection[str] = ()
    """Entries that are not to run again."""
    _workloads: dict[AnyKey, Workload] = field(default_factory=dict)

    def run(self, heat: Heat) -> list[Record]:
        torch.cuda.empty_cache()  # a capture cannot reclaim the pools of earlier graphs
        try:
            with host_memory_limit(self.device):
                if heat[0].suite != "new-size":
                    return _with_yardstick(self._run(heat))
                is_entered = OURS in self.lineup.contestants
                return new_sizes.measure(heat[0], self.device) if is_entered else []
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            failure = f"the row does not fit in memory: {reason(error)}"
            return [Record(c, name, error=failure) for c in heat for name in self.lineup.of(c)]

    def _run(self, heat: Heat) -> list[Record]:
        keys = {case.key for case in heat}
        if self._workloads.keys() != keys:
            self._workloads = {}
            gc.collect()  # vLLM's layers refer to themselves
            torch.cuda.empty_cache()
            self._workloads = {key: workload_of(key, self.device) for key in keys}
        runners: list[_Runner] = []
        for case in heat:
            # Laps of equal length meet the same clock speeds.
            repeats = heat[-1].tokens // case.tokens
            for runner in self._qualify(case, calls_of(case, self._workloads[case.key])):
                runners.append(replace(runner, calls=runner.calls * repeats))

        laps = {i: runner.calls for i, runner in enumerate(runners) if runner.calls}
        if heat[0].suite == "host":
            laps = {i: calls[:1] * _HOST_CALLS_PER_LAP for i, calls in laps.items()}
            times = measure(laps, torch.device("cpu"), rounds=self.rounds)
        else:
            eager = [i for i in laps if runners[i].eager]
            times = measure(laps, self.device, rounds=self.rounds, eager=eager)
        return [replace(runner.record, us=times.get(i)) for i, runner in enumerate(runners)]

    def _qualify(self, case: Case, calls: Sequence[Operands]) -> Iterator[_Runner]:
        floor = floor_us(calls, self.peak) if self.peak and case.suite != "host" else None
        references = functools.cache(functools.partial(_reference, calls[0]))
        for name, contestant in self.lineup.of(case).items():
            blank = Record(case, name, floor_us=floor)
            try:
                entries = contestant(case, calls[0])
            except Exception as error:
                yield _Runner(replace(blank, error=reason(error)))
                continue
            for entry in entries:
                record = replace(
                    blank, variant=entry.variant, source=entry.source, estimate_us=entry.estimate_us
                )
                if record.name in self.faulted:
                    yield _Runner(replace(record, error="not run, since it faulted"))
                elif not self.lineup.skips(record.name):
                    # The yardstick of host time computes another product.
                    checked = (case.suite, name) != ("host", "torch")
                    strict = name in (OURS, CANDIDATE) or case.is_layer  # whose slack is one
                    reference = references(strict, entry.keeps_activations) if checked else None
                    yield self._try_out(record, entry, calls, reference)

    def _try_out(
        self,
        record: Record,
        entry: Entry,
        calls: Sequence[Operands],
        reference: Reference | None,
    ) -> _Runner:
        try:
            bound = [entry.bind(call) for call in calls]
            if reference and (wrong := _mismatch(bound[0], calls[0], reference)):
                return _Runner(replace(record, error=f"wrong result: {wrong}"))
            for call in bound[1:]:  # another routing can take another kernel
                call.run()
            if record.case.suite == "scaling" and self.device.type == "cuda":
                record = replace(record, scratch_bytes=_scratch_bytes(bound[0]))
            _synchronize(self.device)
        except Exception as error:
            if not is_usable(self.device):
                raise Fault(replace(record, error=f"{FAULT}: {reason(error)}")) from error
            return _Runner(replace(record, error=reason(error)))
        return _Runner(record, [call.run for call in bound], entry.eager)


def _with_yardstick(found: list[Record]) -> list[Record]:
    """Copies its time to each other row, which then stands alone when files are merged."""
    yardsticks = [record for record in found if record.case.is_yardstick and record.us]
    cases = dict.fromkeys(record.case for record in found if not record.case.is_yardstick)
    return found + [Record(c, UNQUANTIZED, r.variant, r.us) for r in yardsticks for c in cases]


def _reference(call: Any, strict: bool, keeps_activations: bool) -> Reference:
    if keeps_activations:
        call = replace(call, w13=call.w13.dequantize(), w2=call.w2.dequantize())
    return Reference(call, strict=strict)


def _mismatch(bound: Bound, call: Operands, reference: Reference) -> str | None:
    poison(call.out)
    result = real = bound.run()
    if bound.rows is not None:
        real = torch.index_select(result, 0, bound.rows, out=call.out)
    wrong = reference.mismatch(real[None] if real.dim() < call.out.dim() else real)
    poison(result)  # or the next entry could be allocated a right answer
    return wrong


def _scratch_bytes(bound: Bound) -> int:
    """The most memory that a call takes, given that its output exists."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    bound.run()
    return torch.cuda.max_memory_allocated() - before


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_usable(device: torch.device) -> bool:
    try:
        _synchronize(device)
    except RuntimeError:
        return False
    return True
