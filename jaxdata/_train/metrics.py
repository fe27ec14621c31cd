"""The history that a run makes of its steps' metrics."""

import copy
import math
from collections.abc import Mapping
from typing import Any

Entry = dict[str, Any]

#: Among a step's metrics, how many rows, or items of a `_count`, its means are over.
ROWS = "_rows"
#: How many rows, padding aside, the loss left out.
UNLABELLED = "_unlabelled"
#: Whether the optimizer skipped the update. Only one that can has this metric.
SKIPPED = "_skipped"


class History:
    """The entries so far, and the sums over the steps since the last one."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self.entries: list[Entry] = saved.get("history", [])
        #: The last entry; empty if there is none.
        self.latest = self.entries[-1] if self.entries else {}
        #: Each metric's sum and count, in float64.
        self.window = {name: sums for name, *sums in saved.get("window", [])}
        self._frozen: dict[str, Any] = {}
        #: Over this call of `fit`: rows that counted, rows that did not, and skipped updates.
        self.rows = self.unlabelled = self.skipped = 0

    def add(self, metrics: dict[str, float]) -> None:
        """Count one step, by the examples that its means were over.

        Steps are added one by one, so that how they were grouped can't change the rounding.
        """
        count = metrics.pop(ROWS, 1.0)
        self.rows += int(count)
        self.unlabelled += int(metrics.pop(UNLABELLED, 0))
        if metrics.pop(SKIPPED, 0):
            self.skipped += 1
            count, metrics = 0.0, dict.fromkeys(metrics, 0.0)
        for name, mean in metrics.items():
            total, items = self.window.get(name, (0, 0))
            self.window[name] = [total + mean * count, items + count]

    def close_window(self, step: int) -> Entry:
        """Append the entry for the steps since the last one."""
        means = {name: total / n if n else math.nan for name, (total, n) in self.window.items()}
        self.latest = {"step": step, **means}
        self.entries.append(self.latest)
        self.window = {}
        return self.latest

    def freeze(self) -> None:
        """Keep what follows out of checkpoints.

        The end of a run adds an entry and a validation. A longer run that starts from its last
        checkpoint must have the history of one that never paused.
        """
        self._frozen = self.to_json()

    def to_json(self) -> dict[str, Any]:
        """What a checkpoint keeps."""
        window = [[name, *sums] for name, sums in self.window.items()]
        return self._frozen or {"history": copy.deepcopy(self.entries), "window": window}
