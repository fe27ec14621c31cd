"""What a Dataset reads from: the base class, and the adapter for users' own sources."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxdata._core.errors import DataError, user_fault
from jaxdata._core.fields import Batch, Field, Spec, collate, conform, fresh, is_dense
from jaxdata._core.fingerprint import batch_digest, digest, evenly_spaced

Rows = range | np.ndarray
# How eagerly a source should build its cache before reads: "never" only opens one that exists,
# "try" gives up on damaged rows, which may lie outside the view being read.
Warmth = Literal["never", "try", "all"]


class Decoding(NamedTuple):
    """How far a read decodes, and how strictly."""

    #: Whether images must have the spec's size, which may have been inferred from a sample.
    strict_shapes: bool = True
    #: If false, images may come as `Encoded` objects.
    decode_images: bool = True


STRICT = Decoding()
ANY_SHAPE = Decoding(strict_shapes=False)
ENCODED = Decoding(strict_shapes=False, decode_images=False)


class FileVersion(NamedTuple):
    """What tells a file from an earlier one at its path."""

    path: str
    size: int
    modified: Any
    changed: Any = None


class Source:
    """Rows by random access. Subclasses give `spec`, `__len__`, `read` and `fingerprint`."""

    spec: Spec
    #: The files behind the rows, for cache keys.
    file_versions: Sequence[FileVersion] = ()
    #: Whether the files and the spec alone decide the rows, so that a cache may outlive us.
    cacheable = False
    remote = False
    #: Rows that an ordered pass should read at once, where each read has a fixed cost.
    preferred_read_rows = 1
    #: The fraction of the stored rows that this source is made from.
    share = 1.0

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        """Fresh arrays for these rows. Safe to call from several threads."""
        raise NotImplementedError

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identity of the data, whatever its path."""
        return digest(
            len(self), batch_digest(self.read(evenly_spaced(len(self), 8), list(self.spec)))
        )

    def identify(self, rows: Rows) -> tuple[str, Rows]:
        """A fingerprint and rows under it. Caches answer for what they cache."""
        return self.fingerprint, rows

    def arrays(self, fields: Sequence[str]) -> Batch | None:
        """The whole columns, if `take` on them is all that `read` does."""
        return None

    def is_decoded(self, fields: Sequence[str]) -> bool:
        """Whether these fields are in memory or in a cache."""
        return False

    def warm(self, fields: Sequence[str], warmth: Warmth) -> None:
        """Get ready for many reads of these fields."""

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        """Fetch rows in bulk; reads use them for as long as the result is kept."""
        return None

    def check_batchable(self, fields: Sequence[str]) -> None:
        """Raise if these fields can't be stacked into a batch."""

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        """The stored rows behind these, as (identity of the store, its rows)."""
        return [(self.file_versions or id(self), rows)]

    def locate(self, row: int) -> str:
        """Where a row is stored, for messages."""
        return f"row {row}"


def as_indices(rows: Rows) -> np.ndarray:
    """Rows as an int64 array."""
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)
    return rows


def pick(rows: Rows, positions: Rows) -> Rows:
    """`rows[positions]`, never spelling out a range."""
    if isinstance(positions, range):
        stop = positions.stop if positions.stop >= 0 else None
        return rows[positions.start : stop : positions.step] if positions else range(0)
    if isinstance(rows, range):
        whole = rows.start == 0 and rows.step == 1
        return positions if whole else rows.start + positions * rows.step
    return rows[positions]


def grouped(keys: np.ndarray) -> list[tuple[Any, np.ndarray]]:
    """Each distinct key, ascending, with the positions that hold it."""
    if not len(keys):
        return []
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()]
    bounds = zip(ordered[starts].tolist(), starts, [*starts[1:], len(keys)], strict=True)
    return [(key, order[start:stop]) for key, start, stop in bounds]


def conform_column(
    values: Sequence[Any], field: Field, place: Callable[[int], str], advice: str
) -> np.ndarray:
    """Collate values that users' code made, naming the first that doesn't fit."""
    checked = []
    for i, value in enumerate(values):
        try:
            checked.append(conform(value, field))
        except TypeError as error:
            raise DataError(f"{place(i)}: {error}. {advice}") from None
    return collate(checked, field)


class UserSource(Source):
    """Holds an object with `__len__`, `spec` and `read` to what its spec promises."""

    def __init__(self, source: Any) -> None:
        if missing := [name for name in ("__len__", "spec", "read") if not hasattr(source, name)]:
            raise TypeError(
                f"A source needs __len__, spec and read(indices, fields); {type(source).__name__} "
                f"lacks {', '.join(missing)}. For arrays, use jaxdata.from_arrays."
            )
        spec = source.spec
        if not isinstance(spec, Mapping) or not all(isinstance(f, Field) for f in spec.values()):
            raise TypeError(f"A source's spec maps names to jaxdata.Field, got {spec!r:.200}.")
        self.spec = dict(spec)
        self._source = source
        self._length = len(source)

    def __len__(self) -> int:
        return self._length

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        try:
            got = self._source.read(rows.copy(), list(fields))
        except Exception as error:
            user_fault(error, f"While reading {type(self._source).__name__}.")
            raise
        if not hasattr(got, "get"):
            raise TypeError(f"A source's read must return a dict of arrays, got {got!r:.80}.")
        return {name: self._checked(name, got.get(name), rows) for name in fields}

    def _checked(self, name: str, values: Any, rows: np.ndarray) -> np.ndarray:
        field, owner = self.spec[name], f"{type(self._source).__name__}.read"
        if values is None or len(values) != len(rows):
            count = 0 if values is None else len(values)
            raise DataError(f"{owner} gave {count} values of {name!r} for {len(rows)} indices.")
        exact = isinstance(values, np.ndarray) and values.dtype == field.dtype
        if exact and is_dense(field) and values.shape[1:] == field.shape:
            return np.array(values)  # the source may reuse its buffer
        if None in field.shape:
            values = [fresh(value) for value in values]
        advice = "Correct the source or its spec."
        return conform_column(values, field, lambda i: f"{owner}, {name!r}, row {rows[i]}", advice)

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return [(id(self._source), rows)]
