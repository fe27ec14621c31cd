"""Views laid end to end."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch, Field, Spec, collate, fits, object_array
from jaxdata._core.rows import Rows, as_indices, grouped, pick, take_spans
from jaxdata._core.source import STRICT, Column, Decoding
from jaxdata._core.view import View, fingerprint_of_all
from jaxdata._core.wrapper import Wrapper

# Up to here, a number for each row is worth its memory.
_MAX_LISTED_ROWS = 1 << 26


class Concatenated(Wrapper):
    """Views with the same fields, laid end to end."""

    keeps_rows = False

    def __init__(self, views: Sequence[View]) -> None:
        super().__init__(*views)
        self._views = views
        self._starts = np.cumsum([0, *(len(view.rows) for view in views)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint_of_all(self._views)

    def _parts(self, rows: np.ndarray, fields: Sequence[str]) -> list[tuple[View, np.ndarray]]:
        """The rows that lie in each view, and their places in `rows`."""
        return [
            (self._views[i].take(rows[where] - self._starts[i], fields), where)
            for i, where in grouped(self._starts.searchsorted(rows, "right") - 1)
        ]

    def inputs(self, rows: Rows, fields: Sequence[str]) -> list[View]:
        if not isinstance(rows, range) or rows.step != 1:
            return [view for view, _ in self._parts(as_indices(rows), fields)]
        parts = [
            view.take(
                range(len(view.rows))[max(rows.start - at, 0) : max(rows.stop - at, 0)], fields
            )
            for view, at in zip(self._views, self._starts.tolist(), strict=False)
        ]
        return [view for view in parts if len(view.rows)]

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        if not (parts := self._parts(rows, fields)):
            return {name: collate([], self.spec[name]) for name in fields}
        batches = [view.read(range(len(where)), decoding) for view, where in parts]
        order = np.argsort(np.concatenate([where for _, where in parts]))
        return {name: _joined([part[name] for part in batches]).take(order, 0) for name in fields}

    def locate(self, row: int) -> Location:
        return self.inputs(np.array([row]), ())[0].locate(0)

    def episode_starts(self, rows: Rows) -> np.ndarray | None:
        views = self.inputs(rows, ())
        found = [view.source.episode_starts(view.rows) for view in views]
        if all(starts is None for starts in found):
            return None
        firsts = np.cumsum([0, *(len(view.rows) for view in views)])
        return np.concatenate(
            [at + ([0] if s is None else s) for at, s in zip(firsts, found, strict=False)]
        )

    def column(self, rows: Rows, field: str) -> Column | None:
        arrays: list[np.ndarray] = []
        starts: dict[int, int] = {}
        parts, total = [], 0
        for view in self._views:
            if (found := view.source.column(view.rows, field)) is None:
                return None
            # Parts of one dataset share their array.
            if len(found.arrays) > 1 or id(found.arrays[0]) not in starts:
                start = total
                arrays, total = arrays + found.arrays, total + sum(map(len, found.arrays))
                starts |= {id(found.arrays[0]): start} if len(found.arrays) == 1 else {}
            else:
                start = starts[id(found.arrays[0])]
            parts.append(pick(range(start, total), found.rows))
        spans = [range(*pair) for pair in itertools.pairwise(self._starts.tolist())]
        if all(isinstance(a, range) and a == b for a, b in zip(parts, spans, strict=True)):
            return Column(arrays, rows)
        if len(self) * len(self.spec) > _MAX_LISTED_ROWS:
            return None
        return Column(arrays, pick(np.concatenate([*map(as_indices, parts)]), rows))

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        batch = {name: np.empty(len(rows), np.int64) for name in fields}
        for view, where in self._parts(rows, fields):
            for name, lengths in view.source.lengths(as_indices(view.rows), fields).items():
                batch[name][where] = lengths
        return batch

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        parts = self._parts(rows, fields) or [(self.view.take(rows), rows)]
        batches = [
            view.source.read_spans(as_indices(view.rows), fields, starts[where], stops[where])
            for view, where in parts
        ]
        if len(parts) == 1:
            return batches[0]
        lengths, order = stops - starts, np.concatenate([where for _, where in parts])
        firsts = np.empty_like(lengths)
        firsts[order] = lengths[order].cumsum() - lengths[order]
        items = {name: _joined([batch[name] for batch in batches]) for name in fields}
        return {name: take_spans(items[name], firsts, firsts + lengths) for name in fields}


def _joined(columns: list[np.ndarray]) -> np.ndarray:
    """Images whose size was only inferred may stack in one part and not in the next."""
    if not all(fits(column.shape, (None, *columns[0].shape[1:])) for column in columns):
        columns = [object_array(list(column)) for column in columns]
    return np.concatenate(columns)


def concatenate(views: Sequence[View]) -> View:
    """One view of several. Parts of one source stay on it, and so keep its fast paths."""
    first = views[0]
    if len(views) == 1:
        return first
    length = sum(len(view.rows) for view in views)
    if all(view.source is first.source for view in views) and length <= _MAX_LISTED_ROWS:
        rows = np.concatenate([as_indices(view.rows) for view in views])
        return View(first.source, rows, first.fields)
    return View(Concatenated(views), range(length), first.fields)


def _other_meaning(ours: Field, theirs: Field) -> Field | str | None:
    """How a field of the same shape and dtype still holds something else."""
    if ours.names != theirs.names:
        return "other class names"
    if ours.kind == theirs.kind == "box" and _box_format(ours) != _box_format(theirs):
        return f"another box format ({_box_format(theirs)})"
    return theirs if {ours.kind, theirs.kind} == {"text", "bytes"} else None


def _box_format(field: Field) -> str:
    return field.box_format or "REL_YXYX"


def check_alike(specs: Mapping[Any, Spec], how: str) -> None:
    """Refuse to join datasets whose fields differ in name, shape, dtype or meaning."""
    (first_name, first), *others = specs.items()
    for name, spec in others:
        for field in {**first, **spec}:
            ours, theirs = first.get(field), spec.get(field)
            same = ours and theirs and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            what = _other_meaning(ours, theirs) if ours and theirs and same else theirs or "absent"
            if what:
                raise ValueError(
                    f"{how} datasets need the same fields, but {field!r} is {ours or 'absent'} in "
                    f"{first_name!r} and {what} in {name!r}. Align them with select, map or pad."
                )
