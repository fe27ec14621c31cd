"""The base of sources that are made from other sources."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch
from jaxdata._core.fingerprint import digest
from jaxdata._core.rows import Rows, as_indices, distinct, pick
from jaxdata._core.source import STRICT, Checksums, Column, Decoding, Source
from jaxdata._core.view import View

_MAX_LISTED_ROWS = 1 << 22


class Wrapper(Source):
    """Passes on the rows and fields of a view, with every capability of its source.

    A subclass says how it differs in `made_from` and `marks`, and makes the fields that it changes
    in `read`.

    Attributes:
        views: The view, or several for a subclass that joins them.
        made_from: The fields that are made or altered here, each with the view's field that it is
            made from, if any.
    """

    #: The settings that enter the fingerprint, as JSON.
    marks: Sequence[Any] = ()
    #: Whether the changes only copy values about, so that they need no thread and no cache.
    only_copies = False
    #: Whether row i comes from row i of the view.
    keeps_rows = True

    def __init__(self, view: View, *others: View) -> None:
        self.view, self.views, self.spec = view, [view, *others], view.spec
        self.made_from: dict[str, str | None] = {}
        sources = [each.source for each in self.views]
        self.file_versions, self.chunk = view.source.file_versions, view.source.chunk
        if others:
            self.file_versions = [each for source in sources for each in source.file_versions]
        self.cacheable = all(source.cacheable for source in sources)
        self.maps = sum(source.maps for source in sources)
        self.remote = any(source.remote for source in sources)
        self.preferred_read_rows = min(source.preferred_read_rows for source in sources)

    def changes(self, field: str) -> bool:
        """Whether a field is made or altered here."""
        return field in self.made_from

    def changes_any(self, fields: Sequence[str]) -> bool:
        """Whether any of these fields is."""
        return any(map(self.changes, fields))

    def input_fields(self, fields: Sequence[str]) -> Sequence[str]:
        """The view's fields that these are made from."""
        names = dict.fromkeys(self.made_from.get(name, name) for name in fields)
        return [name for name in names if name is not None]

    def input_rows(self, rows: Rows) -> Rows:
        """The view's row behind each of these, which gives the fields that are not changed."""
        return rows

    def inputs(self, rows: Rows, fields: Sequence[str]) -> list[View]:
        """All that must be read to make these rows and fields."""
        return [self.view.take(self.input_rows(rows), self.input_fields(fields))]

    def source_rows(self, rows: Rows) -> np.ndarray:
        """`input_rows`, as rows of the view's source."""
        return as_indices(pick(self.view.rows, self.input_rows(rows)))

    def __len__(self) -> int:
        return len(self.view)

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        return self.view.source.read(self.source_rows(rows), fields, decoding) if fields else {}

    @functools.cached_property
    def fingerprint(self) -> str:
        own = self.view.fingerprint()
        return digest(own, *self.marks) if self.marks else own

    @functools.cached_property
    def checksums(self) -> frozenset[Checksums]:
        views = self.inputs(range(len(self)), list(self.spec))
        return frozenset().union(*(view.source.checksums for view in views))

    @functools.cached_property
    def cast_labels(self) -> dict:  # type: ignore[override]
        shared = set.intersection(*({*view.source.cast_labels.items()} for view in self.views))
        return {k: names for k, names in shared if not self.changes(k)}

    def locate(self, row: int) -> Location:
        return self.view.locate(self.input_rows(np.array([row]))[0])

    def episode_starts(self, rows: Rows) -> np.ndarray | None:
        return self.view.source.episode_starts(pick(self.view.rows, self.input_rows(rows)))

    def check_batchable(self, fields: Sequence[str]) -> None:
        if passed := [name for name in fields if not self.changes(name)]:
            for view in self.inputs(range(len(self)), passed):
                view.source.check_batchable(view.fields)

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        changed = not self.only_copies and self.changes_any(fields)
        return not changed and all(view.is_decoded for view in self.inputs(rows, fields))

    def column(self, rows: Rows, field: str) -> Column | None:
        if self.changes(field):
            return None
        return self.view.source.column(pick(self.view.rows, self.input_rows(rows)), field)

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        views = self.inputs(rows, fields)
        return [v.source.prefetch(as_indices(v.rows), v.fields) for v in views if not v.is_decoded]

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        if self.changes_any(fields):
            return super().lengths(rows, fields)
        return self.view.source.lengths(self.source_rows(rows), fields)

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        if self.changes_any(fields):
            return super().read_spans(rows, fields, starts, stops)
        return self.view.source.read_spans(self.source_rows(rows), fields, starts, stops)


class Marked(Wrapper):
    """A view under a fingerprint of its own, for a setting that its source's does not show."""

    def __init__(self, view: View, *marks: Any) -> None:
        super().__init__(view)
        self.marks = marks


class Maker(Wrapper):
    """A wrapper that only copies values about. `make` gives the fields that it changes."""

    only_copies = True

    def make(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        """At least these fields, of those that are changed."""
        raise NotImplementedError

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        batch = super().read(rows, [name for name in fields if not self.changes(name)], decoding)
        batch |= self.make(rows, [name for name in fields if name not in batch])
        return {name: batch[name] for name in fields}


class Reindexed(Maker):
    """A wrapper with other rows than its view. It gives `__len__`, `input_rows` and `make`."""

    keeps_rows = False

    def needed_rows(self, rows: np.ndarray) -> Rows:
        """All rows of the view that these are made from."""
        return self.input_rows(rows)

    def inputs(self, rows: Rows, fields: Sequence[str]) -> list[View]:
        # Listing what half of the rows need would cost much, and leave out little.
        most = len(rows) > min(len(self) // 2, _MAX_LISTED_ROWS)
        needed = range(len(self.view)) if most else self.needed_rows(as_indices(rows))
        return [self.view.take(distinct(needed), self.input_fields(fields))]

    def own_rows(self, rows: Rows) -> Rows:
        """The rows of the view that these stand for, in telling whether two datasets overlap."""
        if not isinstance(rows, range):
            return self.input_rows(rows)
        first, last = sorted(self.input_rows(np.array([rows[0], rows[-1]])))
        return range(first, last + 1)

    def column(self, rows: Rows, field: str) -> None:
        return None


def innermost(view: View) -> View:
    """The same rows, beneath the wrappers that change only fields."""
    while isinstance(view.source, Wrapper) and view.source.keeps_rows:
        view = view.source.view.take(view.rows)
    return view


def walk(view: View) -> Iterator[View]:
    """A view, and all the views that it is made from."""
    yield view
    if isinstance(view.source, Wrapper):
        for inner in view.source.views:
            yield from walk(inner)
