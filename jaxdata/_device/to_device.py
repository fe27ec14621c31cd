"""Batches as device arrays, for users' own loops."""

import collections
import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import whole_number
from jaxdata._core.fields import Batch
from jaxdata._core.stream.batches import Batches, Pass
from jaxdata._core.stream.stream import Stream
from jaxdata._device.placement import assemble, batch_axis, for_device, local_slots, move


def to_device(
    batches: Iterable[Any], *, sharding: Sharding | Mesh | None = None, prefetch: int = 2
) -> Generator[Any, None, None]:
    """Yield batches as device arrays, with the next transfers already under way.

    Text and variable-length fields stay NumPy arrays. Of a `Stream` or `Dataset.batches`, each
    host reads only the rows that its devices hold, and a stream's `step` and `get_state()` count
    the batches yielded, not those sent ahead. Any other iterable must give every host the same
    whole batches.

    Args:
        batches: A `Stream`, `Dataset.batches(...)`, or an iterable of dicts, tuples or arrays.
        sharding: A sharding, whose spec is cut to each field's rank; or a mesh, to split rows over
            its axis "data", "batch" or else its first. By default rows are split over the mesh
            set with `jax.set_mesh` or else all devices, and replicated if they don't divide.
        prefetch: Batches sent ahead of the one in use.

    Raises:
        ValueError: The rows don't divide as `sharding` asks, or an integer doesn't fit the device.
    """
    target, prefetch = _Target(sharding), whole_number("prefetch", prefetch, 0)
    if isinstance(batches, Stream):
        slots = _slots(batches._slots, batches.batch_size, target)
        return _follow(batches, target, slots, prefetch)
    if isinstance(batches, Dataset | Mapping | str | bytes) or not isinstance(batches, Iterable):
        raise TypeError(
            "to_device takes an iterable of batches, such as dataset.stream(128) or "
            f"dataset.batches(128); got a {type(batches).__name__}."
        )
    if isinstance(batches, Batches):
        passes = batches._passes
        for each in passes:
            _check_batches(each, target)
        if target.spans_hosts:
            return _ahead((b for each in passes for b in _own_rows(each, target)), prefetch)
    borrowed = not isinstance(batches, Batches)
    return _ahead((target.put(batch, borrowed=borrowed) for batch in batches), prefetch)


class _Target:
    """The `sharding=` argument, applied to fields of any rank."""

    def __init__(self, sharding: Sharding | Mesh | None) -> None:
        self._default = sharding is None
        if sharding is None and not jax.sharding.get_mesh().empty:
            sharding = jax.sharding.get_mesh()
        elif sharding is None and jax.device_count() > 1:
            sharding = Mesh(np.array(jax.devices()), ("data",))
        if isinstance(sharding, Mesh):
            sharding = NamedSharding(sharding, P(batch_axis(sharding)))
        elif isinstance(sharding, jax.Device):
            sharding = jax.sharding.make_single_device_sharding(sharding)
        if sharding is not None and not isinstance(sharding, Sharding):
            raise TypeError(
                "sharding must be a jax.sharding.Mesh or a sharding such as "
                f"NamedSharding(mesh, PartitionSpec('data')), got {sharding!r:.80}."
            )
        self._sharding: Any = sharding
        self._cuts: dict[tuple[int, int], Any] = {}
        self.spans_hosts = sharding is not None and not sharding.is_fully_addressable

    def slots(self, rows: int) -> np.ndarray:
        """Which of so many rows this host holds; raises if they don't divide."""
        return np.arange(rows) if self._sharding is None else local_slots(self._cut(rows, 1), rows)

    def put(self, value: Any, name: str = "", borrowed: bool = False) -> Any:
        """Send a whole batch. A borrowed one is copied, as its memory may be filled again."""
        if isinstance(value, Mapping):
            prefix = f"{name}/" if name else ""
            return {k: self.put(v, f"{prefix}{k}", borrowed) for k, v in value.items()}
        if isinstance(value, tuple) or (isinstance(value, list) and not name):
            items = [self.put(item, f"{name}[{i}]", borrowed) for i, item in enumerate(value)]
            return getattr(value, "_make", type(value))(items)
        array = for_device({name: value})[0].get(name)
        if array is None:
            return (
                copy.deepcopy(value) if borrowed and isinstance(value, np.ndarray | list) else value
            )
        if borrowed and isinstance(array, np.ndarray):
            array = array.copy()
        if self._sharding is None:
            return jax.device_put(array)
        with _naming(name):
            return move(array, self._cut(len(array) if array.ndim else 0, array.ndim))

    def put_rows(self, batch: Batch, slots: np.ndarray, rows: int) -> dict[str, Any]:
        """Send this host's slots of a batch."""
        sent: dict[str, Any] = dict(batch)
        for name, array in for_device(batch)[0].items():
            with _naming(name):
                held, length = slots, rows
                if len(array) != len(slots):  # a batch_transform gave it a length of its own
                    held = self.slots(length := len(array) * rows // len(slots))
                    if len(held) != len(array):
                        raise ValueError(f"Its {length} rows don't divide among the devices.")
                sent[name] = assemble(array, held, length, self._cut(length, array.ndim))
        return sent

    def _cut(self, rows: int, rank: int) -> Sharding:
        sharding = self._sharding
        if not isinstance(sharding, NamedSharding):
            return sharding
        if (rows, rank) not in self._cuts:
            spec = tuple(sharding.spec)[:rank]
            try:
                local_slots(sharding.update(spec=P(*spec[:1])), rows)
            except ValueError:
                if not self._default:
                    raise
                spec = ()
            self._cuts[rows, rank] = sharding.update(spec=P(*spec))
        return self._cuts[rows, rank]


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Field {name!r} can't be sharded as asked. {error}") from error


def _slots(own: np.ndarray, batch_size: int, target: _Target) -> np.ndarray:
    """The slots to read, given those that `shard=` chose."""
    if not target.spans_hosts:
        target.slots(len(own))
        return own
    slots = target.slots(batch_size)
    if len(own) != batch_size and not np.array_equal(own, slots):
        raise ValueError(
            "shard= chose other rows than this host's devices hold. Leave shard= out: "
            "to_device reads each host's rows by itself."
        )
    return slots


def _check_batches(batches: Pass, target: _Target) -> None:
    _slots(batches.slots, batches.batch_size, target)
    rest = len(batches.view.rows) % batches.batch_size if batches.remainder == "keep" else 0
    try:
        target.slots(rest if target.spans_hosts else int((batches.slots < rest).sum()))
    except ValueError:
        raise ValueError(
            f"The last batch has {rest} rows, which don't divide among the devices. "
            "Pass remainder='pad' or remainder='drop' to Dataset.batches."
        ) from None


def _own_rows(batches: Pass, target: _Target) -> Generator[Any, None, None]:
    view, size, keep = batches.view, batches.batch_size, batches.remainder == "keep"
    slots = target.slots(size)
    for batch in (dataclasses.replace(batches, remainder="drop") if keep else batches).read(slots):
        yield target.put_rows(batch, slots, size)
    if keep and (rest := len(view.rows) % size):
        slots = target.slots(rest)
        yield target.put_rows(view.read(slots + (len(view.rows) - rest)), slots, rest)


def _follow(
    stream: Stream, target: _Target, slots: np.ndarray, prefetch: int
) -> Generator[Any, None, None]:
    """Read by step, so that the stream moves only as batches are yielded."""
    reader = stream._open_reader(slots)

    def send(step: int) -> Any:
        if target.spans_hosts:
            return target.put_rows(reader.get(step), slots, stream.batch_size)
        return target.put(reader.get(step))

    with contextlib.closing(reader):
        while True:
            stream._check_open()
            step = stream.step
            for batch in _ahead((send(s) for s in itertools.count(step)), prefetch):
                stream._step = (step := step + 1)
                yield batch
                stream._check_open()
                # `set_state` or `next(stream)` has made what was sent ahead stale.
                if stream.step != step:
                    break


def _ahead(sent: Generator[Any, None, None], prefetch: int) -> Generator[Any, None, None]:
    """Keep `prefetch` transfers under way. A fault waits until its batch is due."""
    queue: collections.deque[Any] = collections.deque()
    fault = None
    with contextlib.closing(sent):
        while True:
            try:
                queue.append(next(sent))
            except StopIteration:
                break
            except Exception as error:
                fault = error
                break
            if len(queue) > prefetch:
                yield queue.popleft()
    while queue:
        yield queue.popleft()
    if fault is not None:
        raise fault
