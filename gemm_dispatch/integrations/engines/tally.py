"""The line of the log that says which layers are ours, and why the others are not."""

from __future__ import annotations

import collections
import logging

from gemm_dispatch.integrations.engines.schemes import Scheme


class Tally:
    def __init__(self, engine: str, logger: logging.Logger) -> None:
        self.engine, self.logger = engine, logger
        self.ours: list[Scheme] = []
        self.reasons: collections.Counter[str] = collections.Counter()

    def report(self) -> None:
        """Of the layers since the last report, if there are any."""
        if total := len(self.ours) + self.reasons.total():
            remarks = {scheme.remark for scheme in self.ours}
            said = [f"gemm_dispatch runs {len(self.ours)} of {total} expert layers"]
            said += sorted(filter(None, remarks))
            said += (f"{count} stay {self.engine}'s: {why}" for why, count in self.reasons.items())
            (self.logger.warning if said[1:] else self.logger.info)("%s", "; ".join(said))
            self.clear()

    def clear(self) -> None:
        self.ours.clear()
        self.reasons.clear()
