"""Rows that were fetched in bulk, for the reads that follow."""

import dataclasses
import weakref
from typing import Any

import numpy as np

from jaxdata._core.rows import search


@dataclasses.dataclass(eq=False)
class Window:
    """Values in memory, under ascending keys such as the numbers of their rows."""

    keys: np.ndarray
    values: Any


class Prefetched:
    """The windows that someone still keeps. Safe on any thread."""

    def __init__(self) -> None:
        self._windows = weakref.WeakValueDictionary[int, Window]()

    def add(self, keys: np.ndarray, values: Any) -> Window:
        """Have `find` give these values for as long as the result is kept."""
        window = Window(keys, values)
        self._windows[id(window)] = window
        return window

    def find(self, keys: np.ndarray) -> tuple[list[tuple], np.ndarray]:
        """For each window: its values, those wanted, and their places in `keys`. Then the rest."""
        found, rest = [], np.arange(len(keys))
        for reference in self._windows.valuerefs():
            if window := reference():
                at, held = search(window.keys, keys[rest])
                found.append((window.values, at[held], rest[held]))
                rest = rest[~held]
        return found, rest
