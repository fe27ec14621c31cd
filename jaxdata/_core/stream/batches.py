"""One ordered pass over a dataset."""

import dataclasses
from collections.abc import Generator, Iterator

import numpy as np

from jaxdata._core.fields import Batch
from jaxdata._core.stream.loader import Loader
from jaxdata._core.stream.plan import Plan
from jaxdata._core.view import View


class Batches:
    """What `Dataset.batches` returns: it has a length, and can be iterated again."""

    def __init__(self, passes: list["Pass"]) -> None:
        #: One, or one for each length bucket.
        self._passes = passes

    def __len__(self) -> int:
        return sum(map(len, self._passes))

    def __iter__(self) -> Iterator[Batch]:
        return read_passes(self._passes, self._passes[0].slots)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Pass(Plan):
    """A plan that goes through the rows once, in order."""

    remainder: str
    #: The rows of each batch that `shard=` chose.
    slots: np.ndarray
    processes: int

    purpose = "pass"

    def __len__(self) -> int:
        rows = len(self.view)
        return rows // self.batch_size if self.remainder == "drop" else -(-rows // self.batch_size)

    def rows_at(self, step: int, slots: np.ndarray) -> View:
        positions, last = slots + step * self.batch_size, len(self.view) - 1
        padded = self.remainder == "pad"
        return self.view.take(
            np.minimum(positions, last) if padded else positions[positions <= last]
        )


def read_passes(passes: list[Pass], slots: np.ndarray) -> Generator[Batch]:
    """The given slots of every batch, one pass after another, with one set of workers."""
    workers = None
    try:
        for plan in filter(len, passes):
            loader, steps = Loader(plan, slots, None, plan.processes), range(len(plan))
            batches = loader.on_threads(steps)
            if loader.processes:
                from jaxdata._core.workers.processes import Workers

                workers = workers or Workers(loader.processes)
                batches = loader.in_processes(steps, workers)
            for step, batch in enumerate(batches):
                if plan.remainder == "pad":
                    batch["_mask"] = slots + step * plan.batch_size < len(plan.view)
                yield batch
    finally:
        if workers is not None:
            workers.shutdown()
