"""A pass over a dataset that finds every damaged record instead of stopping at the first."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata._core import internal
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, Location
from jaxdata._core.fields import Batch, Field, row_bytes
from jaxdata._core.progress import Progress
from jaxdata._core.source import ANY_SHAPE, STRICT, Decoding, Source

_ASSUMED_ROW_BYTES = 256 << 10


@dataclasses.dataclass(frozen=True)
class Damage:
    """`count` records from `row` on that share a fault; an unreadable file has no count."""

    row: int | None
    count: int | None
    location: str
    error: str


class Check:
    """Iterates over the sound rows in batches, gathering the rest in `damage`."""

    def __init__(self, dataset: Dataset) -> None:
        self._view = internal.view_of(dataset)
        self.damage: list[Damage] = []

    def __iter__(self) -> Iterator[Batch]:
        chunks = self._view.map_chunks(self._read, row_size=self._row_size())
        with Progress("Checking", len(self._view.rows)) as progress:
            for found in itertools.chain.from_iterable(chunks):
                if isinstance(found, Damage):
                    self._note(found)
                    progress.advance(found.count or 0)
                else:
                    yield found
                    progress.advance(len(found[self._view.fields[0]]))

    def sound_rows(self, count: int) -> list[int]:
        """The first rows that the pass could read."""
        spans = [range(d.row or 0, (d.row or 0) + (d.count or 0)) for d in self.damage]
        sound = (i for i in range(len(self._view.rows)) if not any(i in span for span in spans))
        return list(itertools.islice(sound, count))

    def _row_size(self) -> int:
        try:
            return self._view.row_size()
        except DataError:  # one of the rows sampled is damaged
            return max(sum(map(row_bytes, self._view.spec.values())), _ASSUMED_ROW_BYTES)

    def _attempt(self, rows: range) -> Batch | str:
        try:
            return self._view.read(rows, ANY_SHAPE)
        except DataError as error:
            return str(error)

    def _read(self, rows: range) -> list[Batch | Damage]:
        """Halve the rows until each part is sound or has one fault."""
        found = self._attempt(rows)
        if not isinstance(found, str):
            return [found]
        # Ends that fail in the same words share a fault, such as a shard that is cut short.
        ends = (self._attempt(end) for end in (rows[:1], rows[-1:]))
        if len(rows) == 1 or all(isinstance(end, str) and end == found for end in ends):
            return [Damage(rows[0], len(rows), self._locate(rows[0]), found)]
        half = len(rows) // 2
        return self._read(rows[:half]) + self._read(rows[half:])

    def _locate(self, row: int) -> str:
        try:
            return str(self._view.locate(row))
        except DataError:
            return f"row {row}"

    def _note(self, damage: Damage) -> None:
        last = self.damage[-1] if self.damage else None
        end = last and (last.row or 0) + (last.count or 0)
        if last and last.error == damage.error and end == damage.row:
            count = (last.count or 0) + (damage.count or 0)
            self.damage[-1] = dataclasses.replace(last, count=count)
        else:
            self.damage.append(damage)


class _Frames(Source):
    """The records of one TFRecord file, read only for their checksums."""

    def __init__(self, path: str) -> None:
        from jaxdata._sources.records.shards import Shards

        self._shards = Shards([path])
        # Reads hold whole records, so a field of their mean size keeps each read small.
        size = self._shards.file_versions[0].size // max(len(self), 1)
        self.spec = {"frame": Field((size,), np.uint8)}

    def __len__(self) -> int:
        return len(self._shards)

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        self._shards.read(rows)
        return {"frame": np.empty((len(rows), 0), np.uint8)}

    def locate(self, row: int) -> Location:
        return self._shards.locate(row)


def check_file(path: str) -> list[Damage]:
    """The records of a TFRecord file that fail their checksums. This needs no schema."""
    try:
        check = Check(Dataset(_Frames(path)))
    except DataError as error:
        return [Damage(None, None, path, str(error))]
    collections.deque(check, maxlen=0)
    return [dataclasses.replace(damage, row=None) for damage in check.damage]
