"""The infinite, seekable iterator of batches."""

import bisect
import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxdata._core.errors import one_of, optional_number, whole_number
from jaxdata._core.fields import Batch
from jaxdata._core.stream.phases import provenance, states
from jaxdata._core.stream.phases.phase import Phase
from jaxdata._core.stream.plan import Plan
from jaxdata._core.stream.reader import Reader

if TYPE_CHECKING:
    import pandas as pd

# A stream reads ahead only after so many steps in a row, as it may be one of a thousand.
_UNGUESSED_STEPS = 4


def shard_slots(batch_size: int, shard: tuple[int, int] | None) -> np.ndarray:
    """The slots of each batch that belong to one host."""
    shard = (0, 1) if shard is None else shard
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be (index, count), got {shard!r}.")
    index, count = whole_number("shard index", shard[0], 0), whole_number("shard count", shard[1])
    if index >= count:
        raise ValueError(f"shard index must be below the count, got {tuple(shard)}.")
    check_divides(batch_size, count, "hosts")
    return np.arange(batch_size).reshape(count, -1)[index]


def check_divides(batch_size: int, count: int, what: str) -> None:
    """Refuse a batch size that can't be shared out, naming sizes that can."""
    if batch_size % count:
        below = batch_size // count * count
        sizes = " or ".join(str(size) for size in (below, below + count) if size)
        raise ValueError(
            f"Batch size {batch_size} does not divide among {count} {what}; use {sizes}."
        )


def _check_transform(name: str, transform: Any, given: str) -> None:
    try:
        if transform is not None:
            inspect.signature(transform).bind(given, "rng")
    except TypeError:
        raise TypeError(
            f"{name} must be a function of ({given}, rng), got {transform!r}. "
            f"For a function of the {given} alone, use Dataset.map."
        ) from None
    except ValueError:
        pass  # a compiled function, which has no signature to check


class Stream:
    """Endless full batches, each a pure function of (dataset, seed, step).

    Made by `Dataset.stream` and `mix`. Nothing is read until a batch is asked for.

    Step `s` holds the positions `[s * n, (s + 1) * n)` of the epochs' orders laid end to end. Use a
    stream from one thread at a time. An error on a thread or worker is raised at its batch's step.

    Threads:
        A stream's threads are its own, so a transform that hangs holds up no other stream. It reads
        ahead from its fifth step in a row, or in `fit` and `to_device` from its second: one batch
        more than it has threads, or as many as fit 512 MiB. That memory is shared with the streams
        that are reading ahead when it starts, and only the 16 that were used last keep threads and
        batches. Batches under 2 MiB that are only copied from memory or a cache use no thread.
        Threads end when the stream is closed or dropped; Python's exit waits for a read that has
        begun.

        The first stream or pass allocates and frees one untouched block of 4 MiB, or 31 MiB for
        large batches. That makes glibc keep up to twice as much freed memory for the rest of the
        process, rather than fault each batch's pages in again.

    Worker processes:
        - The dataset and its functions are pickled at the first batch, and other modules are
          imported anew. Each worker has its own copy of captured state, and another `hash(text)`.
          The first rows are read in the main process too, and a difference beyond the rounding of
          floats raises `ValueError`.
        - Workers see no GPU or TPU, and take under a second to start, plus your function's imports.
        - Arrays, caches and batches pass through /dev/shm, or the temporary folder when that is
          full. Each worker has up to two batches under way. Handing one over takes about half a
          millisecond, so rows that are only copied from a cache are read in the main process.
        - An exception comes with its row and the worker's traceback, and as a `RuntimeError` if it
          can't be pickled.
        - Workers that die are started again, and their batches are read again. Three deaths on one
          batch raise `BrokenExecutor`.
        - Closing or dropping the stream, Ctrl-C and exit end the workers, even if one is stuck.

    Example:
        >>> with jd.from_arrays({"x": np.arange(10)}).stream(4, seed=1) as stream:
        ...     shapes = [next(stream)["x"].shape for _ in range(3)]
        >>> shapes, stream.step
        ([(4,), (4,), (4,)], 3)
    """

    def __init__(
        self, plan: Plan, shard: tuple[int, int] | None, threads: int | None, processes: int | None
    ) -> None:
        _check_transform("transform", plan.transform, "example")
        _check_transform("batch_transform", plan.batch_transform, "batch")
        one_of("damaged", plan.damaged, ("error", "replace"))
        threads = optional_number("threads", threads, 0)
        processes = optional_number("processes", processes, 0) or 0
        self._phases = [Phase(plan, shard_slots(plan.batch_size, shard), threads, processes)]
        self._shard = tuple(shard or (0, 1))
        self._readers: dict[Phase, Reader] = {}
        self._step = 0
        self._closed = False
        #: Gives the batches of the steps before `_end`.
        self._get: Any = None
        self._end = 0

    @property
    def step(self) -> int:
        """The number of batches delivered, which is the step of the next one."""
        return self._step

    @property
    def batch_size(self) -> int:
        """Rows in the next batch, over all hosts."""
        return self._plan.batch_size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        step = self._step
        batch = (self._get if step < self._end else self._start())(step)
        self._step = step + 1
        return batch

    def next(self) -> Batch:
        """The next batch, like `next(stream)`.

        Example:
            >>> stream = jd.from_arrays({"x": np.arange(10)}).stream(4, shuffle=False)
            >>> stream.next()
            {'x': array([0, 1, 2, 3])}
        """
        return self.__next__()

    def at(self, step: int) -> Batch:
        """The batch of any step, in constant time. The stream does not move.

        Example:
            >>> stream = jd.from_arrays({"x": np.arange(10)}).stream(4, shuffle=False)
            >>> stream.at(10**9 + 2), stream.step
            ({'x': array([8, 9, 0, 1])}, 0)
        """
        step = whole_number("step", step, 0)
        return self._reader(self._phase_at(step)[0]).peek(step)

    def then(self, step: int, stream: "Stream", *, skip: int = 0, restart: bool = False) -> Self:
        """A new stream with this one's batches before `step`, and another's from there on.

        Each dataset carries on where it left off, in the order that it has had, so no row repeats
        before its epoch ends. Datasets are matched by their source and chosen rows; names, `map`,
        `select`, `cache` and read options don't count. The new stream is at this one's `step`.

        A later phase's seed does not reorder a dataset that carries on. A slice, `filter`, `concat`
        or `drop_damaged` of a dataset is another one, and starts its own first epoch.

        Args:
            step: The first step of the new phase. It must follow those of earlier calls.
            stream: Gives the phase its datasets, weights, batch size, transforms and workers.
            skip: Batches of the new phase to pass over first. `s.then(900, s, skip=50)` gives at
                step 900 what `s` gives at 950.
            restart: Give a fresh epoch to a dataset that can't carry on, as its packing, bucket
                edges, row weights or kind of shuffle differ. Otherwise that raises.

        Example:
            >>> ds = jd.from_arrays({"x": np.arange(10)})
            >>> stream = ds.stream(2, shuffle=False).then(1, ds.stream(4, shuffle=False))
            >>> next(stream), next(stream)
            ({'x': array([0, 1])}, {'x': array([2, 3, 4, 5])})
        """
        starts = [phase.start for phase in self._phases[1:]]
        earliest = max([self._step, *(start + 1 for start in starts)])
        step, skip = whole_number("step", step, 0), whole_number("skip", skip, 0)
        if step < earliest:
            raise ValueError(
                f"then({step}, ...) would change steps that are already read or planned. Add "
                f"phases in the order of their steps; the next can begin at step={earliest}."
            )
        if not isinstance(stream, Stream):
            raise TypeError(f"then needs a Stream, such as dataset.stream(n); got {stream!r:.80}.")
        if [phase.start for phase in stream._phases[1:]] not in ([], starts):
            raise ValueError(
                "The stream given to then has phases of its own. Chain the calls instead: "
                "a.then(100, b).then(200, c)."
            )
        if stream._shard != self._shard:
            raise ValueError(f"Give every phase the same shard={self._shard}.")
        result = copy.copy(self)
        phase = self._phases[-1].followed_by(stream._phases[-1], step, skip, restart)
        result._phases, result._closed = [*self._phases, phase], False
        return result

    def rows(self, step: int) -> "pd.DataFrame":
        """The rows of a step's batch, over all hosts, without decoding any.

        A packed row has a line for each of its documents. A damaged row is listed, and not the one
        that replaces it.

        A `concat` of packed datasets is listed by packed rows; pack the `concat` instead. An
        unpickled `cache()` of a `map` has left its source behind, so it gives no files, and
        lists packed rows too.

        Returns:
            The `slot` in the batch; the `dataset`'s name in the mix; the `row` there, or under
            `pack` in the dataset that was packed; its `epoch`; and its `place`, a file and record.

        Example:
            >>> stream = jd.from_arrays({"x": np.arange(10)}).stream(4, shuffle=False)
            >>> stream.rows(2)[["row", "epoch"]].values.tolist()
            [[8, 0], [9, 0], [0, 1], [1, 1]]
        """
        step = whole_number("step", step, 0)
        return provenance.rows(self._phase_at(step)[0].plan, step)

    def steps(self, row: int, *, dataset: Any = None, stop: int) -> list[int]:
        """The steps before `stop` whose batch holds a row, as `rows` numbers it.

        In a mix, `dataset` is the name of the row's dataset. It is followed through phases in which
        it has another name. A name that passes to another dataset, as it does between plain
        streams, stands in each phase for the one that has it there.

        Example:
            >>> stream = jd.from_arrays({"x": np.arange(10)}).stream(4, shuffle=False)
            >>> stream.steps(1, stop=6)
            [0, 2, 5]
        """
        row, stop = whole_number("row", row, 0), whole_number("stop", stop, 0)
        return provenance.steps(self._phases, row, dataset, stop)

    def epochs(self, step: int) -> float | dict[Any, float]:
        """The epochs read or skipped before a step. For a mix, `{name: epochs}`.

        Example:
            >>> jd.from_arrays({"x": np.arange(10)}).stream(4).epochs(3)
            1.2
        """
        step = whole_number("step", step, 0)
        phase = self._phase_at(step)[0]
        read = phase.epochs(step)
        return read if phase.plan.weights else read[None]

    def get_state(self) -> dict[str, Any]:
        """The position and what it is a position in, as a small JSON-compatible dict.

        Example:
            >>> stream = jd.from_arrays({"x": np.arange(10)}).stream(4, shuffle=False)
            >>> batch = next(stream)
            >>> stream.get_state()["step"]
            1
        """
        return self._state_at(self._step)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Carry on from a saved position.

        Arrays are compared in full up to 256 MiB, and by a sample above that. So are record files
        and TFDS datasets, if they are local both on saving and on restoring. Otherwise their
        checksums cover 32 evenly spaced blocks of 256 KiB, and can miss a change to a few records.

        Raises:
            ValueError: The state is of other data, of a `map` or transform that gave other
                results, or of another seed, batch size or shuffle. Only the phases that began
                before its step are compared.

        Example:
            >>> stream = jd.from_arrays({"x": np.arange(10)}).stream(4, shuffle=False)
            >>> saved = stream.get_state()
            >>> batch = next(stream)
            >>> stream.set_state(saved)
            >>> next(stream)
            {'x': array([0, 1, 2, 3])}
        """
        states.check_state(self._phases, state)
        self._step, self._end = int(state["step"]), 0

    def close(self) -> None:
        """Stop reading ahead and end the threads or processes. `next` raises from then on.

        Example:
            >>> stream = jd.from_arrays({"x": np.arange(10)}).stream(4, shuffle=False)
            >>> stream.close()
            >>> next(stream)
            Traceback (most recent call last):
            ValueError: This stream is closed. Make a new one with Dataset.stream.
        """
        self._closed, self._get, self._end = True, None, 0
        while self._readers:
            self._readers.popitem()[1].close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}, "_get": None, "_end": 0}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        plans = "".join(f", then from step {each.start:,} {each}" for each in self._phases[1:])
        read = self._phase_at(self._step)[0].epochs(self._step)
        epochs = ", ".join(f"{n:.2f}" if k is None else f"{k!r}: {n:.2f}" for k, n in read.items())
        return (
            f"Stream({self._phases[0]}{plans}, step {self._step}, epochs {epochs}; "
            f"{self._plan.view.describe_fields()})"
        )

    def _phase_at(self, step: int) -> tuple[Phase, int]:
        """The phase of a step, and the first step after that phase."""
        i = bisect.bisect_right(self._phases, step, key=lambda phase: phase.start)
        return self._phases[i - 1], self._phases[i].start if i < len(self._phases) else sys.maxsize

    @property
    def _plan(self) -> Plan:
        return self._phase_at(self._step)[0].plan

    @property
    def _slots(self) -> np.ndarray:
        return self._phase_at(self._step)[0].slots

    def _reader(self, phase: Phase) -> Reader:
        if phase not in self._readers:
            self._readers[phase] = Reader(phase, phase.slots, _UNGUESSED_STEPS)
        return self._readers[phase]

    def _start(self) -> Callable[[int], Batch]:
        """Begin to read the phase that the stream is in, and end the workers of any other."""
        self._check_open()
        phase, end = self._phase_at(self._step)
        for other in self._readers.keys() - {phase}:
            self._readers.pop(other).close()
        self._get, self._end = self._reader(phase).get, end
        return self._get

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This stream is closed. Make a new one with Dataset.stream.")

    def _state_at(self, step: int) -> dict[str, Any]:
        return states.state_at(self._phases, step)
