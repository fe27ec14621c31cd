"""Views laid end to end."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch, Field, Spec, join
from jaxdata._core.rows import Rows, as_indices, by_part, grouped, take_spans
from jaxdata._core.source import STRICT, Decoding, Source
from jaxdata._core.view import View, copied_column, fingerprint_of_all
from jaxdata._core.wrapper import Wrapper

# Up to here, a number for each row is worth its memory.
_MAX_LISTED_ROWS = 1 << 26


class Concatenated(Wrapper):
    """Views with the same fields, laid end to end."""

    keeps_rows = False

    def __init__(self, views: Sequence[View]) -> None:
        super().__init__(*views)
        self._starts = np.cumsum([0, *(len(view) for view in views)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint_of_all(self.views)

    def _parts(self, rows: np.ndarray, fields: Sequence[str]) -> list[tuple[View, np.ndarray]]:
        """The rows that lie in each view, and their places in `rows`. There is always a part."""
        return [
            (self.views[i].take(rows[where] - self._starts[i], fields), where)
            for i, where in grouped(self._starts.searchsorted(rows, "right") - 1) or [(0, rows)]
        ]

    def inputs(self, rows: Rows, fields: Sequence[str]) -> list[View]:
        return [self.views[i].take(own, fields) for i, own in by_part(rows, self._starts)]

    def _in_order(
        self, rows: np.ndarray, fields: Sequence[str], read: Callable[[Source, np.ndarray], Batch]
    ) -> Batch:
        """What `read` gives for the rows of each view's source, in the order of `rows`."""
        parts = self._parts(rows, fields)
        whole = join([read(view.source, as_indices(view.rows)) for view, _ in parts])
        order = np.argsort(np.concatenate([where for _, where in parts]))
        return {name: whole[name].take(order, 0) for name in fields}

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        return self._in_order(rows, fields, lambda source, own: source.read(own, fields, decoding))

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        return self._in_order(rows, fields, lambda source, own: source.lengths(own, fields))

    def locate(self, row: int) -> Location:
        return self.inputs(np.array([row]), ())[0].locate(0)

    def episode_starts(self, rows: Rows) -> np.ndarray | None:
        views = self.inputs(rows, ())
        found = [view.source.episode_starts(view.rows) for view in views]
        if all(starts is None for starts in found):
            return None
        firsts = np.cumsum([0, *(len(view) for view in views)])
        return np.concatenate(
            [at + ([0] if s is None else s) for at, s in zip(firsts, found, strict=False)]
        )

    column = copied_column

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        parts = self._parts(rows, fields)
        batches = [
            view.source.read_spans(as_indices(view.rows), fields, starts[where], stops[where])
            for view, where in parts
        ]
        lengths, order = stops - starts, np.concatenate([where for _, where in parts])
        firsts = np.empty_like(lengths)
        firsts[order] = lengths[order].cumsum() - lengths[order]
        items = join(batches)
        return {name: take_spans(items[name], firsts, firsts + lengths) for name in fields}


def concatenate(views: Sequence[View]) -> View:
    """One view of several. Parts of one source stay on it, and so keep its fast paths."""
    first = views[0]
    if len(views) == 1:
        return first
    length = sum(len(view) for view in views)
    if all(view.source is first.source for view in views) and length <= _MAX_LISTED_ROWS:
        rows = np.concatenate([as_indices(view.rows) for view in views])
        return View(first.source, rows, first.fields)
    return View(Concatenated(views), range(length), first.fields)


def _mismatch(ours: Field | None, theirs: Field | None) -> Field | str | None:
    """How the second field holds something else than the first, if it does."""
    if not ours or not theirs or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return theirs or "absent"
    if ours.names != theirs.names:
        return "other class names"
    if (ours.sample_rate or theirs.sample_rate) != (theirs.sample_rate or ours.sample_rate):
        return theirs
    our_format, their_format = (each.box_format or "REL_YXYX" for each in (ours, theirs))
    if ours.kind == theirs.kind == "box" and our_format != their_format:
        return f"another box format ({their_format})"
    return theirs if ours.dtype == object and ours.kind != theirs.kind else None


def check_alike(specs: Mapping[Any, Spec], how: str) -> None:
    """Refuse to join datasets whose fields differ in name, shape, dtype or meaning."""
    (first_name, first), *others = specs.items()
    for name, spec in others:
        for field in {**first, **spec}:
            if what := _mismatch(first.get(field), spec.get(field)):
                raise ValueError(
                    f"{how} datasets need the same fields, but {field!r} is "
                    f"{first.get(field, 'absent')} in {first_name!r} and {what} in {name!r}. "
                    "Align them with select, map or pad."
                )
