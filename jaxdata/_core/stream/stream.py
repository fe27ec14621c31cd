"""The infinite, seekable iterator of batches."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from jaxdata._core import migrate
from jaxdata._core.errors import optional_number, whole_number
from jaxdata._core.fields import Batch
from jaxdata._core.fingerprint import is_close
from jaxdata._core.identity.samples import samples_of
from jaxdata._core.stream.plan import Plan
from jaxdata._core.stream.reader import Reader

# Version 2 added `checksums`, and version 3 `samples`.
STATE_VERSION = 3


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
        self._plan = plan
        self._slots = shard_slots(plan.batch_size, shard)
        self._threads = optional_number("threads", threads, 0)
        self._processes = optional_number("processes", processes, 0) or 0
        self._step = 0
        self._closed = False
        self._get: Callable[[int], Batch] | None = None

    @property
    def step(self) -> int:
        """The number of batches delivered, which is the step of the next one."""
        return self._step

    @property
    def batch_size(self) -> int:
        """Rows in a batch, over all hosts."""
        return self._plan.batch_size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batch = (self._get or self._start())(self._step)
        self._step += 1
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
        return self._reader.peek(whole_number("step", step, 0))

    def get_state(self) -> dict[str, Any]:
        """The position and what it is a position in, as a small JSON-compatible dict.

        Example:
            >>> stream = jd.from_arrays({"x": np.arange(10)}).stream(4, shuffle=False)
            >>> batch = next(stream)
            >>> stream.get_state()["step"]
            1
        """
        return {
            "version": STATE_VERSION,
            "step": self._step,
            **self._identity,
            "checksums": self._plan.checksums(),
            "samples": {name: sample.tolist() for name, sample in self._samples.items()},
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Carry on from a saved position.

        Raises:
            ValueError: The state is of other data, of a `map` or transform that gave other
                results, or of another seed, batch size or shuffle.

        Example:
            >>> stream = jd.from_arrays({"x": np.arange(10)}).stream(4, shuffle=False)
            >>> saved = stream.get_state()
            >>> batch = next(stream)
            >>> stream.set_state(saved)
            >>> next(stream)
            {'x': array([0, 1, 2, 3])}
        """
        self._check_state(state)
        self._step = whole_number("step", state["step"], 0)

    def close(self) -> None:
        """Stop reading ahead and end the threads or processes. `next` raises from then on.

        Example:
            >>> stream = jd.from_arrays({"x": np.arange(10)}).stream(4, shuffle=False)
            >>> stream.close()
            >>> next(stream)
            Traceback (most recent call last):
            ValueError: This stream is closed. Make a new one with Dataset.stream.
        """
        self._closed, self._get = True, None
        if reader := self.__dict__.pop("_reader", None):
            reader.close()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "_reader"} | {"_get": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        plan = self._plan
        return (
            f"Stream(batches of {self.batch_size} from {len(plan.view.rows):,} rows, "
            f"seed {plan.seed}, step {self._step}; {plan.view.describe_fields()})"
        )

    @functools.cached_property
    def _reader(self) -> Reader:
        return self._open_reader(self._slots)

    def _open_reader(self, slots: np.ndarray) -> Reader:
        """A reader that leaves the stream where it is. Close it after use."""
        return Reader(self._plan, slots, self._threads, self._processes)

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return self._plan.identity()

    @functools.cached_property
    def _samples(self) -> Batch:
        return samples_of(self._plan)

    def _start(self) -> Callable[[int], Batch]:
        self._check_open()
        self._get = self._reader.get
        return self._get

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This stream is closed. Make a new one with Dataset.stream.")

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not {"version", "step"} <= state.keys():
            raise ValueError(f"Expected the dict that get_state returns, got {state!r:.200}.")
        if state["version"] not in range(1, STATE_VERSION + 1):
            raise ValueError(
                f"This stream state has format version {state['version']}, and this jaxdata reads "
                f"up to version {STATE_VERSION}. Upgrade jaxdata."
            )
        now = self._identity
        if state.get("data") != now["data"]:
            now = migrate.without_partition_fields(self._plan).identity()
        words = {"data": "the dataset's fingerprint", "batch_size": "batch size"}
        differences = [
            f"{words.get(key, key)} was {state.get(key)!r:.80}, now {self._identity.get(key)!r:.80}"
            for key in sorted({*now, *state} - {"version", "step", "checksums", "samples"})
            if state.get(key) != now.get(key)
        ]
        differences = differences or [*self._other_content(state)]
        if differences:
            raise ValueError(
                f"The saved state is of another stream: {'; '.join(differences)}. Build the stream "
                f"as it was, or start afresh.{migrate.advice_for_old_state(self._plan.view)}"
            )

    def _other_content(self, state: Mapping[str, Any]) -> Iterator[str]:
        """How the checksums and samples differ that both a state and this stream have."""
        saved = state.get("checksums")
        if saved and any(saved.get(k, now) != now for k, now in self._plan.checksums().items()):
            yield "the data files have the same sizes, but other content"
        for name, was in state.get("samples", {}).items():
            now = self._samples.get(name)
            if now is not None and not is_close(np.array(was), now):
                yield f"{name} has changed from {was!s:.80} to {now.tolist()!s:.80}"
