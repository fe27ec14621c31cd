"""One ordered pass over a dataset."""

from collections.abc import Generator, Iterator

import numpy as np

from jaxdata._core.errors import unknown
from jaxdata._core.fields import Batch
from jaxdata._core.stream.prefetch import BUDGET_BYTES
from jaxdata._core.stream.stream import shard_slots
from jaxdata._core.threads import default_threads, ordered_map
from jaxdata._core.view import View

_RUN_BYTES = 4 << 20


class Batches:
    """What `Dataset.batches` returns: it has a length, and can be iterated again."""

    def __init__(
        self, view: View, size: int, remainder: str, shard: tuple[int, int] | None
    ) -> None:
        if remainder not in ("keep", "pad", "drop"):
            raise ValueError(unknown("remainder", remainder, ("keep", "pad", "drop")))
        self._view, self._size, self._remainder = view, size, remainder
        self._slots = shard_slots(size, shard)

    def __len__(self) -> int:
        full, rest = divmod(len(self._view.rows), self._size)
        return full + (rest > 0 and self._remainder != "drop")

    def __iter__(self) -> Iterator[Batch]:
        return self._read(self._slots)

    def __repr__(self) -> str:
        return f"Batches({len(self):,} of {self._size} rows, remainder={self._remainder!r})"

    def _read(self, slots: np.ndarray) -> Generator[Batch, None, None]:
        """The given slots of every batch."""
        view = self._view
        view.source.check_batchable(view.fields)
        view.warm(repeated=False)
        decoded = view.source.is_decoded(view.fields)
        size = len(slots) * view.row_size()
        run = (
            1
            if decoded
            else max(1, min(view.source.preferred_read_rows // len(slots), _RUN_BYTES // size))
        )
        threads = 0 if decoded else max(1, min(default_threads(), BUDGET_BYTES // size))
        runs = (range(step, min(step + run, len(self))) for step in range(0, len(self), run))
        for batches in ordered_map(lambda steps: self._read_run(steps, slots), runs, threads):
            yield from batches

    def _read_run(self, steps: range, slots: np.ndarray) -> list[Batch]:
        length = len(self._view.rows)
        positions = (np.array(steps)[:, None] * self._size + slots).ravel()
        real = positions < length
        if self._remainder == "pad":
            whole = self._view.read(np.minimum(positions, length - 1)) | {"_mask": real}
        else:
            whole = self._view.read(positions[real])
        if len(steps) == 1:
            return [whole]
        return [
            {name: column[start : start + len(slots)].copy() for name, column in whole.items()}
            for start in range(0, len(positions), len(slots))
        ]
