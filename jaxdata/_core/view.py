"""Some rows and fields of a source: what a Dataset is made of."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

import numpy as np

from jaxdata._core.errors import Location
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
from jaxdata._core.rows import Rows, as_indices, pick
from jaxdata._core.source import ANY_SHAPE, STRICT, Decoding, Source
from jaxdata._core.workers.threads import ordered_map

T = TypeVar("T")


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

    @functools.cached_property
    def spec(self) -> Spec:
        return {name: self.source.spec[name] for name in self.fields}

    @property
    def is_decoded(self) -> bool:
        """Whether every value is in memory or in a cache."""
        return self.source.is_decoded(self.rows, self.fields)

    def require_rows(self, verb: str) -> None:
        """Refuse to do something with no rows."""
        if not len(self.rows):
            raise ValueError(
                f"Can't {verb} an empty dataset. Check the slice or mask that made it."
            )

    def read(self, positions: Rows, decoding: Decoding = STRICT) -> Batch:
        """The rows at these positions of the view."""
        return self.source.read(as_indices(pick(self.rows, positions)), self.fields, decoding)

    def read_all(self) -> Batch:
        """Every row, holding little besides the result."""
        count = len(self.rows)
        if not count or all(self.source.column(self.rows, name) for name in self.fields):
            return self.read(range(count))
        arrays: Batch = {}
        done = 0
        for batch in self.chunks():
            for name, part in batch.items():
                if not done:
                    arrays[name] = np.empty((count, *part.shape[1:]), part.dtype)
                arrays[name][done : done + len(part)] = part
            done += len(part)
        return arrays

    def take(self, positions: Rows, fields: Sequence[str] | None = None) -> "View":
        """The view of some of these rows, and of other fields if they are given."""
        chosen = self.fields if fields is None else tuple(fields)
        return View(self.source, pick(self.rows, positions), chosen)

    def locate(self, position: int) -> Location:
        """Where the row at a position is stored."""
        return self.source.locate(int(self.rows[position]))

    def lengths(self) -> Batch:
        """The length of every value along its first axis, reading as little as it can."""
        found = {
            n: np.full(len(self.rows), f.shape[0] or 0, np.int64) for n, f in self.spec.items()
        }
        varying = tuple(name for name, field in self.spec.items() if field.shape[0] is None)
        view = dataclasses.replace(self, fields=varying)

        def measure(part: range) -> None:
            rows = as_indices(pick(self.rows, part))
            for name, lengths in self.source.lengths(rows, varying).items():
                found[name][part.start : part.stop] = lengths

        # Sampling the rows' size would decode what a source may measure without decoding.
        flat = view.is_decoded and all(map(is_flat, view.spec.values()))
        count = CHUNK_ROWS if flat else self.source.preferred_read_rows
        if varying:
            row_size = max(1, CHUNK_BYTES // count) if count > 1 else None
            collections.deque(view.map_chunks(measure, not flat, row_size), maxlen=0)
        return found

    def row_size(self) -> int:
        """Bytes in a decoded row; a sample decides for fields that vary."""
        varying = [name for name, field in self.spec.items() if not is_dense(field)]
        size = sum(row_bytes(field) for field in self.spec.values() if is_dense(field))
        if varying and len(self.rows):
            part, sizes = dataclasses.replace(self, fields=tuple(varying)), []
            for row in evenly_spaced(len(self.rows), 1 if self.source.remote else 8).tolist():
                sizes.append(batch_bytes(part.read(range(row, row + 1), ANY_SHAPE)))
                if sum(sizes) > CHUNK_BYTES:
                    break
            size += sum(sizes) // len(sizes)
        return max(size, 1)

    def chunks(self, decoding: Decoding = STRICT) -> Generator[Batch, None, None]:
        """Every row in order, a few megabytes at a time."""
        return self.map_chunks(lambda part: self.read(part, decoding), threaded=not self.is_decoded)

    def map_chunks(
        self, call: Callable[[range], T], threaded: bool = True, row_size: int | None = None
    ) -> Generator[T, None, None]:
        """`call(positions)` for each few megabytes of rows, in order."""
        count = max(1, min(CHUNK_BYTES // (row_size or self.row_size()), CHUNK_ROWS))
        whole = range(len(self.rows))
        parts = (whole[start : start + count] for start in whole[::count])
        return ordered_map(call, parts, None if threaded and len(whole) > count else 0)

    def fingerprint(self) -> str:
        """Identity of the rows and fields, however the view was arrived at."""
        source, rows = self.source.original(self.rows)
        if len(rows) > 1 and isinstance(rows, np.ndarray):
            steps = np.diff(rows)
            evenly = (steps == steps[0]).all()
            chosen = [int(rows[0]), int(steps[0])] if evenly else [array_digest(rows)]
        else:
            chosen = [int(rows[0]), int(rows[1] - rows[0])] if len(rows) > 1 else [*map(int, rows)]
        return digest(source.fingerprint, len(rows), chosen, spec_digest(self.spec))

    def shared_rows(self, other: "View") -> int:
        """How many of this view's rows are stored rows that `other` holds too."""
        theirs = other.source.origins(other.rows)
        count = 0
        for origin, rows in self.source.origins(self.rows):
            if candidates := [held for key, held in theirs if key == origin]:
                mine = as_indices(rows)
                count += int(np.any([_among(mine, held) for held in candidates], axis=0).sum())
        return count


def _among(rows: np.ndarray, held: Rows) -> np.ndarray:
    if isinstance(held, np.ndarray):
        return np.isin(rows, held)
    index, rest = np.divmod(rows - held.start, held.step)
    return (rest == 0) & (index >= 0) & (index < len(held))


def fingerprint_of_all(views: Iterable[View]) -> str:
    """Identity of several views, in order."""
    return digest([view.fingerprint() for view in views])
