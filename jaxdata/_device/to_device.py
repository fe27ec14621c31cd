"""Batches as device arrays, for users' own loops."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Generator, Iterable, Mapping
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import whole_number
from jaxdata._core.stream.batches import Batches, Pass, read_passes
from jaxdata._core.stream.reader import Reader
from jaxdata._core.stream.stream import Stream
from jaxdata._device.arrays import ahead, assemble, move
from jaxdata._device.dtypes import for_device
from jaxdata._device.placement import Placement, batch_axes, local_slots


def to_device(
    batches: Iterable[Any], *, sharding: Sharding | Mesh | None = None, prefetch: int = 2
) -> Generator[Any]:
    """Yield batches as device arrays, with the next transfers already under way.

    Text and variable-length fields stay NumPy arrays. Of a `Stream` or `Dataset.batches`, each
    host reads only the rows that its devices hold, and a stream's `step` and `get_state()` count
    the batches yielded, not those sent ahead. Any other iterable must give every host the same
    whole batches.

    An iterable's batches are copied, so it may reuse its buffers.

    64-bit numbers are narrowed unless JAX's x64 mode is on. An integer that doesn't fit raises. So
    does a float64 field whose values float32 would merge, as with timestamps, large ids or
    coordinates: subtract an offset first, or store it as float32 to accept the rounding.

    Args:
        batches: A `Stream`, `Dataset.batches(...)`, or an iterable of dicts, tuples or arrays.
        sharding: A sharding, whose spec is cut to each field's rank; or a mesh, to split rows over
            all its axes named "data", "batch", "replica" or "fsdp", or else its first. By default
            rows are split over the mesh set with `jax.set_mesh` or else all devices, and
            replicated if they don't divide.
        prefetch: Batches sent ahead of the one in use.

    Raises:
        ValueError: The rows don't divide as `sharding` asks, or numbers don't fit the device.

    Example:
        >>> stream = jd.from_arrays({"x": np.arange(8)}).stream(4, shuffle=False)
        >>> batches = jd.to_device(stream)
        >>> next(batches)["x"]
        Array([0, 1, 2, 3], dtype=int32)
        >>> stream.step
        1
    """
    sender = Sender(sharding, may_replicate=sharding is None)
    prefetch = whole_number("prefetch", prefetch, 0)
    if isinstance(batches, Stream):
        sender.slots_to_read(batches._slots, batches.batch_size)  # to raise now
        return _follow(batches, sender, prefetch)
    if isinstance(batches, Dataset | Mapping | str | bytes) or not isinstance(batches, Iterable):
        raise TypeError(
            "to_device takes an iterable of batches, such as dataset.stream(128) or "
            f"dataset.batches(128); got a {type(batches).__name__}."
        )
    if not isinstance(batches, Batches):
        return ahead((sender.put(batch, borrowed=True) for batch in batches), prefetch)
    for each in batches._passes:
        _check_divides(each, sender)
    sent = _own_rows(batches, sender) if sender.spans_hosts else map(sender.put, batches)
    return ahead(sent, prefetch)


class Sender:
    """Sends batches as the `sharding=` argument says, whatever the rank of their fields."""

    def __init__(self, sharding: Any, may_replicate: bool) -> None:
        self._may_replicate = may_replicate
        if sharding is None:
            default = Placement(None)
            sharding = default.home or default.mesh
        if isinstance(sharding, Mesh):
            sharding = NamedSharding(sharding, P(batch_axes(sharding)))
        elif isinstance(sharding, jax.Device):
            sharding = jax.sharding.make_single_device_sharding(sharding)
        if not isinstance(sharding, Sharding | None):
            raise TypeError(
                "sharding must be a jax.sharding.Mesh or a sharding such as "
                f"NamedSharding(mesh, PartitionSpec('data')), got {sharding!r:.80}."
            )
        self._sharding = sharding
        self.spans_hosts = sharding and not sharding.is_fully_addressable

    def slots(self, rows: int) -> np.ndarray:
        """Which of so many rows this host holds; raises if they don't divide."""
        return local_slots(self._cut(rows, 1), rows) if self._sharding else np.arange(rows)

    def slots_to_read(self, chosen: np.ndarray, batch_size: int) -> np.ndarray:
        """The rows of each batch that this host reads, given those that `shard=` has `chosen`."""
        if not self.spans_hosts:
            self.slots(len(chosen))
            return chosen
        slots = self.slots(batch_size)
        if len(chosen) != batch_size and not np.array_equal(chosen, slots):
            raise ValueError(
                "shard= chose other rows than this host's devices hold. Leave shard= out: "
                "to_device reads each host's rows by itself."
            )
        return slots

    def put(
        self, value: Any, share: Fraction | int = 1, borrowed: bool = False, name: str = ""
    ) -> Any:
        """Send a batch, or this host's `share` of its rows.

        A `borrowed` one is copied first, as its iterator may fill the same memory again.
        """
        if isinstance(value, Mapping):
            prefix = name and f"{name}/"
            return {k: self.put(v, share, borrowed, f"{prefix}{k}") for k, v in value.items()}
        if isinstance(value, tuple) or (isinstance(value, list) and not name):
            items = [self.put(v, share, borrowed, f"{name}[{i}]") for i, v in enumerate(value)]
            return getattr(value, "_make", type(value))(items)
        array = for_device(name, value)
        sent = value if array is None else array
        if borrowed and isinstance(sent, np.ndarray | list):
            sent = copy.deepcopy(sent)
        if array is None:
            return sent
        if self._sharding is None:
            return jax.device_put(sent)
        try:
            sharding = self._cut(len(sent) // share if sent.ndim else 0, sent.ndim)
            return move(sent, sharding) if share == 1 else assemble(sent, sharding, share)
        except ValueError as error:
            raise ValueError(f"Field {name!r} can't be sharded as asked. {error}") from error

    def _cut(self, rows: int, rank: int) -> Any:
        """The sharding with its spec cut to an array's rank, if the array's rows divide."""
        sharding = self._sharding
        if not isinstance(sharding, NamedSharding):
            return sharding
        try:
            local_slots(sharding.update(spec=sharding.spec[: min(rank, 1)]), rows)
        except ValueError:
            if not self._may_replicate:
                raise
            rank = 0
        return sharding.update(spec=sharding.spec[:rank])


def _rows_left_over(batches: Pass) -> int:
    """The size of the short last batch, if there is one."""
    return len(batches.view) % batches.batch_size if batches.remainder == "keep" else 0


def _check_divides(batches: Pass, sender: Sender) -> None:
    sender.slots_to_read(batches.slots, batches.batch_size)
    rest = _rows_left_over(batches)
    try:
        sender.slots(rest if sender.spans_hosts else int((batches.slots < rest).sum()))
    except ValueError:
        raise ValueError(
            f"The last batch has {rest} rows, which don't divide among the devices. "
            "Pass remainder='pad' or remainder='drop' to Dataset.batches."
        ) from None


def _own_rows(batches: Batches, sender: Sender) -> Generator:
    """Read and send only this host's rows. A short last batch has slots of its own."""
    for each in batches._passes:
        rest, slots = _rows_left_over(each), sender.slots(each.batch_size)
        full = dataclasses.replace(each, remainder="drop") if rest else each
        for batch in read_passes([full], slots):
            yield sender.put(batch, Fraction(len(slots), each.batch_size))
        if rest:
            slots = sender.slots(rest)
            batch = each.view.read(len(each.view) - rest + slots)
            yield sender.put(batch, Fraction(len(slots), rest))


def _follow(stream: Stream, sender: Sender, prefetch: int) -> Generator:
    """Read by step, so that the stream moves only as batches are yielded."""
    while True:
        stream._check_open()
        phase, end = stream._phase_at(stream.step)
        slots = sender.slots_to_read(phase.slots, stream.batch_size)
        share = Fraction(len(slots), stream.batch_size) if sender.spans_hosts else 1
        with contextlib.closing(Reader(phase, slots)) as reader:
            while phase.start <= stream.step < end:
                batches = map(reader.get, range(stream.step, end))
                sent = map(functools.partial(sender.put, share=share), batches)
                for step, batch in enumerate(ahead(sent, prefetch), stream.step + 1):
                    stream._step = step
                    yield batch
                    stream._check_open()
                    # `set_state` or `next(stream)` has made what was sent ahead stale.
                    if stream.step != step:
                        break
