"""`Dataset.windows`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._core.errors import unknown, whole_number
from jaxdata._core.fields import Batch, Field, check_fields, object_array
from jaxdata._core.fingerprint import array_digest, digest
from jaxdata._core.rows import Rows, as_indices
from jaxdata._core.source import STRICT, Decoding
from jaxdata._core.view import View
from jaxdata._core.wrapper import Reindexed, Wrapper


class _Window(NamedTuple):
    """A field of the rows at some offsets; without a field, which of them are real."""

    field: str | None
    offsets: np.ndarray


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
        if edge not in ("drop", "repeat"):
            raise ValueError(unknown("edge", edge, ("drop", "repeat")))
        view.require_rows("take windows of")
        _check_ordered(view)
        self._edge, self._stride = edge, whole_number("stride", stride)
        self._windows: dict[str, _Window] = {}
        for name, value in windows.items():
            self._add(name, value)
        self.spec = {**view.spec, **{n: self._field(w) for n, w in self._windows.items()}}
        starts = view.source.episode_starts(view.rows) if by is None else _runs(view, *by)
        #: The first row of each episode, and then the number of rows.
        self._edges = np.append([0] if starts is None else starts, len(view.rows))
        self._offsets = np.unique(
            np.concatenate([[0], *(w.offsets.ravel() for w in self._windows.values())])
        )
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
        made: dict[str, str | None] = {
            name + field[len(group) :]: field for field in check_fields([group], self.view.spec)
        }
        made |= {f"{name}_mask": None} if self._edge == "repeat" else {}
        for new, field in made.items():
            if new in self._windows or (new != field and new in self.view.spec):
                raise ValueError(f"windows would overwrite the field {new!r}; choose another name.")
            self._windows[new] = _Window(field, offsets.astype(np.int64))

    def _field(self, window: _Window) -> Field:
        if window.field is None:
            return Field(window.offsets.shape, bool)
        field = self.view.spec[window.field]
        kind = "video" if field.kind == "image" and window.offsets.ndim else field.kind
        return dataclasses.replace(field, shape=(*window.offsets.shape, *field.shape), kind=kind)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @functools.cached_property
    def fingerprint(self) -> str:
        windows = {name: [w.field, w.offsets.tolist()] for name, w in self._windows.items()}
        settings = [windows, array_digest(self._edges), self._edge, self._stride]
        return digest(self.view.fingerprint(), "windows", settings)

    def changes(self, field: str) -> bool:
        return field in self._windows

    def input_fields(self, fields: Sequence[str]) -> Sequence[str]:
        names = (self._windows[name].field if self.changes(name) else name for name in fields)
        return list(dict.fromkeys(name for name in names if name is not None))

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
        if len(rows) * len(self._offsets) > len(self.view.rows):
            return range(len(self.view.rows))
        return self._at(rows, self._offsets)[0].ravel()

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return self.view.source.origins(self.source_rows(rows))

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        batch = super().read(rows, [name for name in fields if not self.changes(name)], decoding)
        # Fields with the same offsets are read together.
        groups: dict[bytes, list[str]] = {}
        for name in filter(self.changes, fields):
            groups.setdefault(self._windows[name].offsets.tobytes(), []).append(name)
        for offsets, names in groups.items():
            found, real = self._at(rows, np.frombuffer(offsets, np.int64))
            needed = self.view.take(found.ravel(), self.input_fields(names))
            values = needed.read(range(found.size)) if needed.fields else {}
            for name in names:
                field, shape = self._windows[name].field, self._windows[name].offsets.shape
                column = real.ravel() if field is None else values[field]
                column = column.copy() if len(names) > 1 else column
                column = column.reshape(len(rows), *shape, *column.shape[1:])
                ragged = shape and None in self.spec[name].shape
                batch[name] = self._stacked(name, column) if ragged else column
        return {name: batch[name] for name in fields}

    def _stacked(self, name: str, windows: np.ndarray) -> np.ndarray:
        """Frames of a size that is not declared are one array all the same, if they agree."""
        frames = self.spec[name].kind in ("video", "mask")
        alike = [frames and len({item.shape for item in items}) == 1 for items in windows]
        return object_array(
            [np.stack(w) if same else w for w, same in zip(windows, alike, strict=True)]
        )


def _check_ordered(view: View) -> None:
    while True:
        rows, source = view.rows, view.source
        if (
            (rows.step < 0 and len(rows) > 1)
            if isinstance(rows, range)
            else (np.diff(rows) <= 0).any()
        ):
            raise ValueError(
                "These rows are shuffled, reversed or repeated, so their neighbours mean nothing. "
                "Take windows first, and shuffle those with stream. If this order is the true one, "
                "as after sorting by time, say so: jaxdata.concat([ds]).windows(...)."
            )
        if not isinstance(source, Wrapper) or not source.keeps_rows:
            return
        view = source.view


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
