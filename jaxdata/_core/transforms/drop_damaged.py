"""A pass over a dataset that finds every damaged record instead of stopping at the first."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jaxdata._core.errors import DataError, FileAccessError, log
from jaxdata._core.fields import Batch, row_bytes
from jaxdata._core.progress import Progress
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.view import View

_ASSUMED_ROW_BYTES = 256 << 10


@dataclasses.dataclass(frozen=True)
class Damage:
    """`count` records from `row` on that share a fault; an unreadable file has no count."""

    row: int | None
    count: int | None
    location: str
    error: str


class Check:
    """Iterates over the sound rows in batches, gathering the rest in `damage`.

    Errors of the `fatal` kinds are raised instead.
    """

    def __init__(self, view: View, fatal: tuple[type[DataError], ...] = ()) -> None:
        self._view, self._fatal = view, fatal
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
        except self._fatal:
            raise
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


def sound_rows(view: View) -> np.ndarray:
    """The positions of the rows that can be read. The others are logged."""
    check, sound = Check(view, fatal=(FileAccessError,)), np.ones(len(view.rows), bool)
    collections.deque(check, maxlen=0)
    for damage in check.damage:
        first, count = damage.row or 0, damage.count or 0
        sound[first : first + count] = False
        log.warning("Dropped %s: %s", "1 row" if count == 1 else f"{count:,} rows", damage.error)
    return np.flatnonzero(sound)
