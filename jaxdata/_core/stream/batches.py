"""One ordered pass over a dataset."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator

import numpy as np

from jaxdata._core.cache.policy import prepare
from jaxdata._core.errors import unknown
from jaxdata._core.fields import Batch
from jaxdata._core.stream.in_processes import CHECKED_ROWS, read_in_order, warn_if_different
from jaxdata._core.stream.prefetch import BUDGET_BYTES
from jaxdata._core.view import View
from jaxdata._core.workers.processes import Workers
from jaxdata._core.workers.threads import default_threads, on_worker, ordered_map

_RUN_BYTES = 4 << 20


class Batches:
    """What `Dataset.batches` returns: it has a length, and can be iterated again."""

    def __init__(self, passes: list["Pass"]) -> None:
        #: One, or one for each length bucket.
        self._passes = passes

    def __len__(self) -> int:
        return sum(map(len, self._passes))

    def __iter__(self) -> Iterator[Batch]:
        return _read(self._passes, self._passes[0].slots)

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
    processes: int = 0

    def __post_init__(self) -> None:
        if self.remainder not in ("keep", "pad", "drop"):
            raise ValueError(unknown("remainder", self.remainder, ("keep", "pad", "drop")))

    def __len__(self) -> int:
        full, rest = divmod(len(self.view.rows), self.batch_size)
        return full + (rest > 0 and self.remainder != "drop")

    def read(self, slots: np.ndarray) -> Generator[Batch, None, None]:
        """The given slots of every batch."""
        return _read([self], slots)

    def _prepare(self, slots: np.ndarray) -> tuple[int, int]:
        """Open caches. Gives the batches to read at once, and the bytes in one."""
        view = self.view
        view.source.check_batchable(view.fields)
        prepare(view, "pass")
        size = len(slots) * view.row_size()
        run = min(view.source.preferred_read_rows // len(slots), _RUN_BYTES // size)
        return 1 if view.is_decoded else max(1, run), size

    def _first_rows(self, slots: np.ndarray) -> Batch:
        return self._read_run(slots[:CHECKED_ROWS], 1, 0)[0]

    def _read_run(self, slots: np.ndarray, run: int, start: int) -> list[Batch]:
        length, steps = len(self.view.rows), range(start, min(start + run, len(self)))
        positions = (np.array(steps)[:, None] * self.batch_size + slots).ravel()
        real = positions < length
        if self.remainder == "pad":
            whole = self.view.read(np.minimum(positions, length - 1)) | {"_mask": real}
        else:
            whole = self.view.read(positions[real])
        if len(steps) == 1:
            return [whole]
        return [
            {name: column[at : at + len(slots)].copy() for name, column in whole.items()}
            for at in range(0, len(positions), len(slots))
        ]


def _read(passes: list[Pass], slots: np.ndarray) -> Generator[Batch, None, None]:
    """One pass after another, with one set of workers."""
    with contextlib.ExitStack() as stack:
        workers = None
        for each in passes:
            run, size = each._prepare(slots)
            read = functools.partial(each._read_run, slots, run)
            starts, decoded = range(0, len(each), run), each.view.is_decoded
            if each.processes and starts and not decoded and not on_worker():
                workers = workers or stack.enter_context(Workers(each.processes))
                workers.share(read)
                for number, batch in enumerate(read_in_order(workers, read, starts)):
                    if not number:
                        warn_if_different(batch, functools.partial(each._first_rows, slots))
                    yield batch
            else:
                threads = 0 if decoded else max(1, min(default_threads(), BUDGET_BYTES // size))
                for batches in ordered_map(read, starts, threads):
                    yield from batches
