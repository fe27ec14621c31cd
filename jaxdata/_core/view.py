"""Some rows and fields of a source: what a Dataset is made of."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from jaxdata._core.cache.memory_map import keep_freed_pages
from jaxdata._core.errors import DataError, Location, printable
from jaxdata._core.fields import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    Batch,
    Spec,
    batch_bytes,
    is_dense,
    is_flat,
    row_bytes,
)
from jaxdata._core.fingerprint import array_digest, digest, evenly_spaced, spec_digest
from jaxdata._core.rows import Rows, as_indices, in_pieces, pick
from jaxdata._core.source import STRICT, Column, Decoding, Source
from jaxdata._core.workers.threads import ordered_map

T = TypeVar("T")

_SAMPLES = 8
_MAX_COPIED_BYTES = 128 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Some rows and fields of a source."""

    source: Source
    rows: Rows
    fields: tuple[str, ...]

    @classmethod
    def of(cls, source: Source) -> "View":
        """All rows and fields of a source."""
        return cls(source, range(len(source)), tuple(source.spec))

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def spec(self) -> Spec:
        return {name: self.source.spec[name] for name in self.fields}

    @property
    def is_decoded(self) -> bool:
        """Whether every value is in memory or in a cache."""
        return self.source.is_decoded(self.rows, self.fields)

    def require_rows(self, verb: str) -> None:
        """Refuse to do something with no rows."""
        if not len(self):
            raise ValueError(
                f"Can't {verb} an empty dataset. Check the slice or mask that made it. The "
                "function of a filter sees class ids; to choose by name, use where."
            )

    def read(self, positions: Rows, decoding: Decoding = STRICT) -> Batch:
        """The rows at these positions of the view."""
        return self.source.read(as_indices(pick(self.rows, positions)), self.fields, decoding)

    def read_all(self) -> Batch:
        """Every row, holding little besides the result."""
        count = len(self)
        if not count:
            return self.read(range(0))
        arrays: Batch = {}
        done = 0
        for batch in self.chunks():
            for name, part in batch.items():
                if not done:
                    arrays[name] = np.empty((count, *part.shape[1:]), part.dtype)
                arrays[name][done : done + len(part)] = part
            done += len(part)
        return arrays

    def take(self, positions: Rows, fields: Iterable[str] | None = None) -> "View":
        """The view of some of these rows, and of other fields if they are given."""
        chosen = self.fields if fields is None else tuple(fields)
        return View(self.source, pick(self.rows, positions), chosen)

    def select(self, fields: Iterable[str]) -> "View":
        """The view of other fields of these rows."""
        return View(self.source, self.rows, tuple(fields))

    def describe_fields(self) -> str:
        """The fields, for a `repr`."""
        return printable(", ".join(f"{name}: {field}" for name, field in self.spec.items()))

    def locate(self, position: SupportsIndex) -> Location:
        """Where the row at a position is stored."""
        return self.source.locate(int(self.rows[position]))

    def lengths(self) -> Batch:
        """The length of every value along its first axis, reading as little as it can."""
        found = {
            name: np.full(len(self), field.shape[0] or 0, np.int64)
            for name, field in self.spec.items()
        }
        view = self.select(name for name, field in self.spec.items() if field.shape[0] is None)
        if not view.fields:
            return found

        def measure(part: range) -> None:
            rows = as_indices(pick(self.rows, part))
            for name, lengths in self.source.lengths(rows, view.fields).items():
                found[name][part.start : part.stop] = lengths

        # Sampling the rows' size would decode what a source may measure without decoding.
        flat = view.is_decoded and all(map(is_flat, view.spec.values()))
        count = CHUNK_ROWS if flat else self.source.preferred_read_rows
        row_size = CHUNK_BYTES // count if count > 1 else None
        list(view.map_chunks(measure, not flat, row_size))
        return found

    def row_size(self) -> int:
        """Bytes in a decoded row; a sample decides for fields that vary."""
        size = sum(map(row_bytes, self.spec.values()))
        varying = self.select(name for name, field in self.spec.items() if not is_dense(field))
        everything, sampled, count = range(len(self)), 0, 0
        if varying.fields:
            # Ever longer runs, as single rows of a sparse column may all be empty. Each place in
            # remote data costs a request, so only the last run is read there.
            places = evenly_spaced(len(everything), _SAMPLES).tolist()
            runs = [(start, 2**i) for i, start in enumerate(reversed(places))]
            for start, length in runs[-1:] if self.source.remote else runs:
                run = everything[start : start + min(length, self.source.preferred_read_rows)]
                sampled += batch_bytes(varying.read(run, Decoding(False, borrowed=varying.fields)))
                count += len(run)
                if sampled > CHUNK_BYTES:
                    break
        return max(size + sampled // max(count, 1), 1)

    def chunks(self, decoding: Decoding = STRICT) -> Generator[Batch, None, None]:
        """Every row in order, a few megabytes at a time."""
        return self.map_chunks(lambda part: self.read(part, decoding), threaded=not self.is_decoded)

    def map_chunks(
        self, call: Callable[[range], T], threaded: bool = True, row_size: int | None = None
    ) -> Generator[T, None, None]:
        """`call(positions)` for each few megabytes of rows, in order."""
        count = max(1, min(CHUNK_BYTES // (row_size or self.row_size()), CHUNK_ROWS))
        keep_freed_pages()
        whole = range(len(self))
        return ordered_map(call, in_pieces(whole, count), threaded and len(whole) > count)

    def fingerprint(self) -> str:
        """Identity of the rows and fields, however the view was arrived at."""
        source, rows = self.source.original(self.rows)
        return digest(source.fingerprint, *describe_rows(rows), spec_digest(self.spec))


def copied_column(source: Source, rows: Rows, field: str) -> Column | None:
    """`Source.column` for values that lie in several arrays: small ones are joined once."""
    view, spec = View(source, rows, (field,)), source.spec[field]
    if is_dense(spec) and len(source) * row_bytes(spec) <= _MAX_COPIED_BYTES and view.is_decoded:
        with contextlib.suppress(DataError):  # the batch that holds the row reports it
            return Column(view.read_all()[field], range(len(rows)))
    return None


def describe_rows(rows: Rows) -> tuple[int, list]:
    """Rows as a little JSON, which is the same for a range and for its array."""
    chosen: list[Any] = [int(row) for row in rows[:1]]
    if len(rows) > 1:
        step = int(rows[1] - rows[0])
        evenly = isinstance(rows, range) or (np.diff(rows) == step).all()
        chosen = [*chosen, step] if evenly else [array_digest(as_indices(rows))]
    return len(rows), chosen


def fingerprint_of_all(views: Iterable[View]) -> str:
    """Identity of several views, in order."""
    return digest([view.fingerprint() for view in views])
