"""`Dataset.windows`."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import one_of, whole_number
from jaxdata._core.fields import Batch, Field, check_fields, object_array, stack_frames
from jaxdata._core.fingerprint import array_digest
from jaxdata._core.rows import Rows, as_indices, distinct
from jaxdata._core.transforms.checks import refuse_overwriting
from jaxdata._core.view import View
from jaxdata._core.wrapper import Reindexed, Wrapper, innermost


class Windows(Reindexed):
    """Each row with the values of its neighbours, within its episode."""

    def __init__(
        self,
        view: View,
        windows: Mapping[str, Any],
        by: tuple[str, np.ndarray] | None,
        edge: str,
        stride: int,
    ) -> None:
        super().__init__(view)
        if not isinstance(windows, Mapping) or not windows:
            raise TypeError(
                f"windows needs a mapping such as {{'action': range(4)}}, got {windows!r}."
            )
        one_of("edge", edge, ("drop", "repeat"))
        view.require_rows("take windows of")
        self._edge, self._stride = edge, whole_number("stride", stride)
        self.spec: dict[str, Field] = dict(view.spec)
        #: The offsets of each field that is made. One that is made from no field is a mask.
        self._windows: dict[str, np.ndarray] = {}
        for name, value in windows.items():
            self._add(name, value)
        starts = view.source.episode_starts(view.rows) if by is None else _runs(view, *by)
        #: The first row of each episode, and then the number of rows.
        self._edges = np.append([0] if starts is None else starts, len(view))
        _check_even(view, self._edges)
        self._offsets = np.unique(np.hstack([0, *self._windows.values()]))
        before, after = (-self._offsets[0], self._offsets[-1]) if edge == "drop" else (0, 0)
        lengths = np.diff(self._edges)
        counts = -(-np.maximum(lengths - before - after, 0) // self._stride)
        if not counts.any():
            longest = view.locate(self._edges[lengths.argmax()])
            raise ValueError(
                f"A window of {before + after + 1:,} rows is longer than every episode. The "
                f"longest has {lengths.max():,}, from {longest}. "
                'Use fewer offsets, or pass edge="repeat".'
            )
        self._before, self._firsts = before, np.append(0, counts.cumsum())

    def _add(self, name: str, value: Any) -> None:
        renamed = isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str)
        group, given = value if renamed else (name, value)
        offsets = np.asarray(given)
        if offsets.dtype.kind not in "iu" or offsets.ndim > 1 or not offsets.size:
            raise TypeError(
                f"The offsets of {name!r} must be whole numbers, such as range(-3, 1) or 1; "
                f"got {given!r:.80}."
            )
        for source in check_fields([group], self.view.spec):
            new, field = name + source[len(group) :], self.view.spec[source]
            kind = "video" if field.kind == "image" and offsets.ndim else field.kind
            self._add_field(new, source, offsets, field, kind)
        if self._edge == "repeat":
            self._add_field(f"{name}_mask", None, offsets, Field((), bool), "tensor")

    def _add_field(
        self, name: str, source: str | None, offsets: np.ndarray, item: Field, kind: str
    ) -> None:
        refuse_overwriting("windows", [name], self._windows if name == source else self.spec)
        self.made_from[name], self._windows[name] = source, offsets.astype(np.int64)
        self.spec[name] = dataclasses.replace(item, shape=(*offsets.shape, *item.shape), kind=kind)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def marks(self) -> tuple:  # type: ignore[override]
        windows = {name: [self.made_from[name], at.tolist()] for name, at in self._windows.items()}
        return "windows", [windows, array_digest(self._edges), self._edge, self._stride]

    def _at(self, rows: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The view's rows at these offsets from each row, and which needed no repeating."""
        episodes = self._firsts.searchsorted(rows, "right") - 1
        first, stop = self._edges[episodes, None], self._edges[episodes + 1, None]
        own = first + self._before + (rows - self._firsts[episodes])[:, None] * self._stride
        wanted = own + offsets.ravel()
        found = wanted.clip(first, stop - 1)
        return found, found == wanted

    def input_rows(self, rows: Rows) -> np.ndarray:
        return self._at(as_indices(rows), np.zeros(1, np.int64))[0][:, 0]

    def needed_rows(self, rows: np.ndarray) -> Rows:
        if len(rows) * len(self._offsets) > len(self.view):
            return range(len(self.view))
        return self._at(rows, self._offsets)[0].ravel()

    def overlap(self, rows: Rows) -> bool:
        """Whether any two of these windows have a row of the view in common."""
        ends, _ = self._at(as_indices(distinct(rows)), self._offsets[[0, -1]])
        return bool((ends[1:, 0] <= ends[:-1, 1]).any())

    def make(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        # Fields with the same offsets are read together.
        batch, groups = {}, collections.defaultdict(list)
        for name in fields:
            groups[self._windows[name].tobytes()].append(name)
        for names in groups.values():
            found, real = self._at(rows, self._windows[names[0]])
            needed = self.view.take(found.ravel(), self.input_fields(names))
            values = needed.read(range(found.size)) if needed.fields else {}
            for name in names:
                source, shape = self.made_from[name], self._windows[name].shape
                column = real.ravel() if source is None else values[source]
                column = column.copy() if len(names) > 1 else column
                column = column.reshape(len(rows), *shape, *column.shape[1:])
                if shape and None in self.spec[name].shape:
                    is_frames = self.spec[name].kind in ("video", "mask")
                    column = object_array([*map(stack_frames, column)] if is_frames else column)
                batch[name] = column
        return batch


def _check_even(view: View, edges: np.ndarray) -> None:
    """Refuse rows that are out of order, or unevenly spaced within the episodes at these edges."""
    view = innermost(view)
    rows, source = view.rows, view.source
    steps = np.diff(rows[:2] if isinstance(rows, range) else rows)
    if (steps <= 0).any():
        raise ValueError(
            "These rows are shuffled, reversed or repeated, so their neighbours mean nothing. "
            "Take windows first, and shuffle those with stream. If this order is the true one, "
            "as after sorting by time, say so: jaxdata.concat([ds]).windows(...)."
        )
    inside = steps[np.isin(np.arange(len(steps)) + 1, edges, invert=True)]
    if (inside != inside[:1]).any():
        raise ValueError(
            "These rows have gaps, as after a random split, filter, where or drop_damaged, so a "
            "window would take distant rows for neighbours. Take windows first and choose among "
            "them; or cut with slices, as in ds[:n]; or, if whole episodes were chosen, pass "
            "by='episode'. If these are true neighbours, say so: jaxdata.concat([ds]).windows(...)."
        )
    if isinstance(source, Wrapper) and source.views[1:]:
        for part in source.inputs(rows, ()):
            _check_even(part, edges)
            edges = edges - len(part.rows)


def _runs(view: View, name: str, keys: np.ndarray) -> np.ndarray:
    """The first row of each run of equal keys."""
    starts = np.append(0, np.flatnonzero(keys[1:] != keys[:-1]) + 1)
    firsts = np.unique(keys[starts], return_index=True)[1]
    if len(firsts) < len(starts):
        row = starts[np.setdiff1d(np.arange(len(starts)), firsts)[0]]
        raise view.locate(row).error(
            f"{name} = {keys[row : row + 1].tolist()[0]!r} comes again after its run has ended. "
            f"Sort the rows by {name!r}, or give each run a value of its own."
        )
    return starts
