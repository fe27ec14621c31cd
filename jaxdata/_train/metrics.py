"""Per-step metrics, gathered into the entries of a run's history."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._train.step import ROWS

Entry = dict[str, Any]


class History:
    """The entries so far, and the sums over the steps since the last one."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self.entries: list[Entry] = saved.get("history", [])
        self._window: dict[str, list[float]] = {
            name: [total, weight] for name, total, weight in saved.get("window", [])
        }

    def add(self, names: Sequence[str], lines: np.ndarray) -> None:
        """Count some steps, one per line, each by the rows that its means were over."""
        columns = dict(zip(names, lines.astype(np.float64).T, strict=True))
        weights = columns.pop(ROWS, np.ones(len(lines)))
        for name, column in columns.items():
            sums = self._window.setdefault(name, [0.0, 0.0])
            # One by one, so that how the steps were grouped can't change the rounding.
            for value, weight in zip(column.tolist(), weights.tolist(), strict=True):
                sums[0] += value * weight
                sums[1] += weight

    def close_window(self, step: int) -> Entry:
        """Append the entry for the steps since the last one."""
        means = {name: total / n if n else np.nan for name, (total, n) in self._window.items()}
        self._window = {}
        self.entries.append({"step": step, **means})
        return self.entries[-1]

    @property
    def has_open_window(self) -> bool:
        """Whether steps have been counted since the last entry."""
        return bool(self._window)

    def to_json(self) -> dict[str, Any]:
        """What a checkpoint keeps."""
        window = [[name, *sums] for name, sums in self._window.items()]
        return {"history": copy.deepcopy(self.entries), "window": window}
