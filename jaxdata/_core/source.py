"""What a Dataset reads from."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._core.errors import Locate, Location
from jaxdata._core.fields import Batch, Spec, slices_of
from jaxdata._core.fingerprint import batch_digest, digest, evenly_spaced
from jaxdata._core.rows import Rows


class Decoding(NamedTuple):
    """How far a read decodes, and how strictly."""

    #: Whether images must have the spec's size, which may have been inferred from a sample.
    strict_shapes: bool = True
    #: If false, images may come as `Encoded` objects.
    decode_images: bool = True
    #: Fields that the caller only looks at, whose values may be views of a cache and not copies.
    #: A sound or a sequence of frames may be a `Recording`, which decodes only its slices.
    borrowed: tuple[str, ...] = ()


#: What a window of `Blocks("auto")` holds.
WINDOW_BYTES = 64 << 20

STRICT = Decoding()
ANY_SHAPE = Decoding(strict_shapes=False)
ENCODED = Decoding(strict_shapes=False, decode_images=False)


class FileVersion(NamedTuple):
    """What tells a file from an earlier one at its path."""

    path: str
    size: int
    modified: Any
    changed: Any = None


class Checksums(NamedTuple):
    """Digests of a source's files: of a sample of their bytes, and of all if that is cheap."""

    sample: str
    whole: str | None


class Column(NamedTuple):
    """Values that lie ready in memory: value i is `array[rows[i]]`."""

    array: np.ndarray
    rows: Rows


class Source:
    """Rows by random access. A source gives `spec`, `__len__` and `read`, and pickles.

    The rest are optional capabilities, with defaults that are right for any source. A `Wrapper`
    forwards them all.
    """

    spec: Spec
    #: The class names of labels that a `map` has cast, and that the spec therefore leaves unnamed.
    cast_labels: Mapping = {}

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        """Fresh arrays for these rows. Safe to call from several threads."""
        raise NotImplementedError

    # Where the rows are stored.

    #: The files behind the rows, for cache keys.
    file_versions: Sequence[FileVersion] = ()
    #: Whether the files and the spec alone decide the rows, so that a cache may outlive us.
    cacheable = False
    #: Whatever else decides them, as JSON, for the key of the automatic cache.
    decoding: Any = None
    remote = False
    #: The attribute that holds the arrays or the function which decide the rows, besides the files.
    #: A kept cache digests it in full.
    known_by = ""
    #: For the result of `Dataset.cache`: a digest of its store's checksums.
    stored = ""
    #: How many mapped functions the rows have come through.
    maps = 0
    #: For a user's function: the rows whose results enter a cache's key.
    sampled_rows = 0
    #: Rows that an ordered pass should read at once, where each read has a fixed cost.
    preferred_read_rows = 1
    #: The rows that are stored together and their bytes, for `Blocks("auto")`.
    chunk = 16, 256 << 10
    #: A few words for a dataset's `repr`.
    summary = ""
    #: Fields that come from the names of the files' folders, with each file's value.
    partitions: Mapping[str, np.ndarray] = {}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identity of the data, whatever its path."""
        sample = self.read(evenly_spaced(len(self), 8), list(self.spec))
        return digest(len(self), batch_digest(sample))

    @functools.cached_property
    def checksums(self) -> frozenset[Checksums]:
        """A closer look at files whose `fingerprint`, which may never change, sees too little."""
        return frozenset()

    def original(self, rows: Rows) -> tuple["Source", Rows]:
        """The source and rows that these are a cache of, or else themselves."""
        return self, rows

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        """Where these rows are stored, as (a file or another hashable, the rows there)."""
        return [(tuple(self.file_versions) or id(self), rows)]

    def locate(self, row: int) -> Location:
        """Where a row is stored, for messages."""
        return Location(f"row {row}")

    def locator(self, rows: Any, part: str = "") -> Locate:
        """`locate` for a position among these rows, or for a part of that row."""

        def locate(position: int) -> Location:
            place = self.locate(int(rows[position]))
            return place.within(part) if part else place

        return locate

    def episode_starts(self, rows: Rows) -> np.ndarray | None:
        """For ascending rows that `explode` made, the positions at which a new parent begins."""
        return None

    def check_batchable(self, fields: Sequence[str]) -> None:
        """Raise if these fields can't be stacked into a batch."""

    # Quicker ways to read them.

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        """Whether reading these is no more than copying from memory or from a cache."""
        return False

    def column(self, rows: Rows, field: str) -> Column | None:
        """A dense field of these rows without reading it, if `take` is all that `read` does."""
        return None

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        """Fetch rows in bulk; reads use them for as long as the result is kept."""
        return None

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        """The length of each row's values along their first axis."""
        batch = self.read(rows, fields, ENCODED._replace(borrowed=tuple(fields)))
        return {name: np.fromiter(map(len, batch[name]), np.int64) for name in fields}

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        """`value[start:stop]` of each row, end to end. The spans must lie within the values."""
        needed, which = np.unique(rows, return_inverse=True)
        batch = self.read(needed, fields, Decoding(borrowed=tuple(fields)))
        return {n: slices_of(batch[n], which, starts, stops, self.spec[n]) for n in fields}
