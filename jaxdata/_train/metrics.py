"""The history that a run makes of its steps' metrics."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxdata._core.errors import listing

Entry = dict[str, Any]

#: Among a step's metrics, how many rows, or items of a `_count`, its means are over.
ROWS = "_rows"
#: How many rows, padding aside, the loss left out.
UNLABELLED = "_unlabelled"
#: Whether the optimizer skipped the update. Only one that can has this metric.
SKIPPED = "_skipped"
#: The shares of the counted rows that have some label -1, and that show it to mean "no label".
MINUS, PLAIN = "_minus", "_plain"

#: In the history: the gradient's global norm, and the items since the entry before.
GRAD_NORM, ITEMS = "grad_norm", "items"

# So many rows in a row that lack a class are no chance, however rare it is.
_ENOUGH_ROWS = 1000


def check_signs(plain: float, left_out: float) -> None:
    """Refuse labels whose -1 was left out of the loss, though it must be a class."""
    if left_out and not plain:
        raise ValueError(
            "The only labels are -1 and +1, or -1, 0 and 1 for a model of three classes, but -1 "
            "means no label, so one class would be left out. Number the classes from 0, as with "
            "y = (y > 0).astype(int) for two or y = y + 1 for three. If -1 does mean no label, "
            "leave those rows out with Dataset.filter, or name the classes: dataset.map(dict, "
            "spec={'y': jaxdata.Field((), 'int64', names=[...])})."
        )


def as_metrics(values: Any, source: str) -> Entry:
    """The dict of numbers that a user's function has returned, as floats."""
    try:
        with jax.transfer_guard("allow"):
            return {str(name): float(value) for name, value in values.items()}
    except (AttributeError, TypeError, ValueError):
        raise TypeError(
            f"{source} must return a dict of single numbers, such as {{'score': 0.5}}; got "
            f"{values!r:.120}."
        ) from None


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
        has_items = ROWS in metrics and not metrics.keys() & {UNLABELLED, ITEMS}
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
            weight = bool(count) if name == GRAD_NORM else count
            self.window[name] = [total + mean * weight, items + weight]
        if has_items:
            self.window[ITEMS] = [self.window["loss"][1], 1]

    def check_labels(self, last: bool) -> None:
        """Refuse a class numbered -1, once there are enough rows to tell or the run ends."""
        if self.rows >= (1 if last else _ENOUGH_ROWS):
            check_signs(self._plain, self._minus + self.unlabelled)

    def close_window(self, step: int) -> Entry:
        """Append the entry for the steps since the last one."""
        means = {name: total / n if n else math.nan for name, (total, n) in self.window.items()}
        self.latest = {"step": step, **means}
        self.entries.append(self.latest)
        self.window = {}
        return self.latest

    def extend_latest(self, answer: Mapping) -> None:
        """Add what a callback has returned to the latest entry, and to a checkpoint's copy."""
        latest = self.latest
        values = {
            name: x for name, x in answer.items() if name not in latest or x is not latest[name]
        }
        if clash := values.keys() & latest:
            raise ValueError(
                f"The callback returned {listing(clash)}, which the entry has. Rename that."
            )
        for entry in [latest, *self._frozen.get("history", [])[-1:]]:
            if entry["step"] == latest["step"]:
                entry |= as_metrics(values, "A callback")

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
