"""One ordered pass over a dataset."""

import dataclasses
from collections.abc import Generator, Iterator

import numpy as np

from jaxdata._core.cache.policy import prepare
from jaxdata._core.errors import unknown
from jaxdata._core.fields import Batch
from jaxdata._core.stream.prefetch import BUDGET_BYTES
from jaxdata._core.threads import default_threads, ordered_map
from jaxdata._core.view import View

_RUN_BYTES = 4 << 20


class Batches:
    """What `Dataset.batches` returns: it has a length, and can be iterated again."""

    def __init__(self, passes: list["Pass"]) -> None:
        #: One, or one for each length bucket.
        self._passes = passes

    def __len__(self) -> int:
        return sum(map(len, self._passes))

    def __iter__(self) -> Iterator[Batch]:
        for each in self._passes:
            yield from each.read(each.slots)

    def __repr__(self) -> str:
        size, remainder = self._passes[0].batch_size, self._passes[0].remainder
        return f"Batches({len(self):,} of {size} rows, remainder={remainder!r})"


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """Everything that decides the batches of one ordered pass."""

    view: View
    batch_size: int
    remainder: str
    #: The rows of each batch that `shard=` chose.
    slots: np.ndarray

    def __post_init__(self) -> None:
        if self.remainder not in ("keep", "pad", "drop"):
            raise ValueError(unknown("remainder", self.remainder, ("keep", "pad", "drop")))

    def __len__(self) -> int:
        full, rest = divmod(len(self.view.rows), self.batch_size)
        return full + (rest > 0 and self.remainder != "drop")

    def read(self, slots: np.ndarray) -> Generator[Batch, None, None]:
        """The given slots of every batch."""
        view = self.view
        view.source.check_batchable(view.fields)
        prepare(view, "pass")
        decoded = view.is_decoded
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
        length = len(self.view.rows)
        positions = (np.array(steps)[:, None] * self.batch_size + slots).ravel()
        real = positions < length
        if self.remainder == "pad":
            whole = self.view.read(np.minimum(positions, length - 1)) | {"_mask": real}
        else:
            whole = self.view.read(positions[real])
        if len(steps) == 1:
            return [whole]
        return [
            {name: column[start : start + len(slots)].copy() for name, column in whole.items()}
            for start in range(0, len(positions), len(slots))
        ]
