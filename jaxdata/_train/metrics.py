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
#: The shares of the counted rows that have some label -1, and that show it to mean "no label".
MINUS, PLAIN = "_minus", "_plain"

# So many rows in a row with no label but +1 are no chance, however rare the other classes.
_ENOUGH_ROWS = 1000


def check_signs(plain: float, left_out: float) -> None:
    """Refuse labels whose -1 was left out of the loss, and whose others are all +1."""
    if left_out and not plain:
        raise ValueError(
            "The only labels are -1 and +1, but -1 means no label, so one class would be left "
            "out. Number the classes from 0, as with y = (y > 0).astype(int). If -1 does mean no "
            "label, leave those rows out with Dataset.filter."
        )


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
        self._minus = self._plain = 0.0

    def add(self, metrics: dict[str, float]) -> None:
        """Count one step, by the examples that its means were over.

        Steps are added one by one, so that how they were grouped can't change the rounding.
        """
        count = metrics.pop(ROWS, 1.0)
        self.rows += int(count)
        self.unlabelled += int(metrics.pop(UNLABELLED, 0))
        self._minus += metrics.pop(MINUS, 0)
        self._plain += metrics.pop(PLAIN, 1)
        if metrics.pop(SKIPPED, 0):
            self.skipped += 1
            count, metrics = 0.0, dict.fromkeys(metrics, 0.0)
        for name, mean in metrics.items():
            total, items = self.window.get(name, (0, 0))
            self.window[name] = [total + mean * count, items + count]

    def check_labels(self, last: bool) -> None:
        """Refuse labels of -1 and +1, once there are enough to tell or the run is at its end."""
        if self.rows >= (1 if last else _ENOUGH_ROWS):
            check_signs(self._plain, self._minus + self.unlabelled)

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
