"""A pass over a dataset that finds every damaged record instead of stopping at the first."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jaxdata._core.errors import DataError, FileAccessError, advise
from jaxdata._core.fields import Batch, row_bytes
from jaxdata._core.progress import Progress
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.view import View

_ASSUMED_ROW_BYTES = 256 << 10


@dataclasses.dataclass
class Damage:
    """`count` records from `row` on that share a fault; an unreadable file has no count."""

    row: int | None
    count: int | None
    location: str
    error: str


class Check:
    """Iterates over the rows that can be read, in batches, gathering the rest in `damage`.

    Errors of the `fatal` kinds are raised instead.

    Attributes:
        readable: For each row, whether it has been read.
    """

    def __init__(self, view: View, fatal: tuple[type[DataError], ...] = ()) -> None:
        self._view, self._fatal = view, fatal
        self.damage: list[Damage] = []
        self.readable = np.zeros(len(view), bool)

    def __iter__(self) -> Iterator[Batch]:
        view, previous, first = self._view, None, 0
        try:
            row_size = view.row_size()
        except DataError:  # one of the rows sampled is damaged
            row_size = max(sum(map(row_bytes, view.spec.values())), _ASSUMED_ROW_BYTES)
        parts = itertools.chain.from_iterable(view.map_chunks(self._read, row_size=row_size))
        with Progress("Checking", len(view)) as progress:
            for rows, found in parts:
                if not isinstance(found, str):
                    self.readable[rows.start : rows.stop] = True
                    yield found
                elif found == previous:
                    self.damage[-1].count = rows.stop - first
                else:
                    first = rows.start
                    self.damage.append(Damage(first, len(rows), str(view.locate(first)), found))
                previous = found
                progress.advance(len(rows))

    def _attempt(self, rows: range) -> Batch | str:
        try:
            return self._view.read(rows, ANY_SHAPE)
        except self._fatal:
            raise
        except DataError as error:
            return str(error)

    def _read(self, rows: range) -> list[tuple[range, Batch | str]]:
        """Halve the rows until each part gives a batch, or has one fault."""
        found, half = self._attempt(rows), len(rows) // 2
        # Ends that fail in the same words share a fault, such as a shard that is cut short.
        ends = map(self._attempt, (rows[:1], rows[-1:]))
        if isinstance(found, str) and half and any(end != found for end in ends):
            return self._read(rows[:half]) + self._read(rows[half:])
        return [(rows, found)]


def check_rows(view: View) -> Check:
    """A finished pass. A file that can't be read raises, since its rows may be undamaged."""
    check = Check(view, fatal=(FileAccessError,))
    collections.deque(check, maxlen=0)
    return check


def readable_rows(view: View) -> np.ndarray:
    """The positions of the rows that can be read. The others are warned of."""
    check = check_rows(view)
    for damage in check.damage:
        advise(f"Dropped {damage.count:,} row{'' if damage.count == 1 else 's'}: {damage.error}")
    return np.flatnonzero(check.readable)
