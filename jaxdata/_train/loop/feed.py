"""The three ways that batches reach the step: streamed, resident, or from a plain iterator."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxdata._core.errors import log
from jaxdata._core.fields import is_dense, row_bytes
from jaxdata._core.stream.batches import Batches
from jaxdata._core.stream.plan import Plan
from jaxdata._core.stream.stream import Stream
from jaxdata._device.columns import Column, upload
from jaxdata._device.placement import Placement, is_local, move
from jaxdata._train.loop.dispatch import LIVE
from jaxdata._train.step.diagnosis import device_fields
from jaxdata._train.step.step import Arrays

# For backends that don't say how much memory they have, such as the CPU.
_DEFAULT_ROOM = 4 << 30
_RESIDENT_FRACTION = 0.25
# An order costs much the same for one batch as for thousands of positions.
_ORDER_POSITIONS = 32768
_REMEMBERED_FIELD_BYTES = 1 << 16
# Streamed batches are stacked up to this size. Past it, sending them costs more than a dispatch.
_STACK_BYTES = 2 << 20
_MAX_STEPS = 32


def free_memory(placement: Placement) -> int:
    """Bytes unused on the fullest of this host's devices."""
    devices: Any = placement.replicated.addressable_devices
    stats = [device.memory_stats() or {} for device in devices]
    return min(s.get("bytes_limit", _DEFAULT_ROOM) - s.get("bytes_in_use", 0) for s in stats)


def is_out_of_memory(error: Exception) -> bool:
    """Whether a device, or its compiler, found no room. XLA says so only in the message."""
    return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)


class Feed:
    """Gives the inputs of each dispatch."""

    #: Whole columns on the device, of which `take` gives row numbers.
    resident: dict[str, Column] | None = None
    #: Makes the feed to go on with, if the device runs out of memory.
    fallback: "Callable[[], Feed] | None" = None
    #: The most steps that are worth taking in one dispatch; if over 1, a batch's shapes and dtypes.
    max_steps = 1
    batch_shapes: Arrays
    #: Fields that stay on the host.
    host_fields: list[str]
    #: Rows, over all hosts, in each batch of the latest `take`.
    batch_size: int
    #: Whether batches differ in shape by design, and how many shapes are known to come.
    varies, shapes = False, 1

    def take(self, step: int, count: int, capacity: int) -> tuple[Any, int]:
        """Inputs for up to `count` steps, padded to `capacity` if that is over 1, and their count.

        A count of 0 ends the run.
        """
        raise NotImplementedError

    def batch_at(self, step: int) -> Arrays:
        """The batch of a step since the last `forget`, to explain a failure."""
        raise NotImplementedError

    def forget(self) -> None:
        """The steps so far went well."""

    def close(self) -> None:
        """Free threads and memory."""


class Streamed(Feed):
    """Reads a stream by step, with a reader of its own, so the user's stream never moves."""

    def __init__(self, stream: Stream, placement: Placement) -> None:
        self.batch_size, self.host_fields, self._placement = stream.batch_size, [], placement
        self._reader = stream._open_reader(placement.slots(stream.batch_size))
        self._plan = plan = stream._plan
        self.varies = plan.buckets is not None or plan.batch_transform is not None
        self.shapes = len(plan.buckets.views) if plan.buckets else 1
        self._fault: Exception | None = None
        # Slower reads must overlap single steps. The clock sets the count, which hosts must share.
        if plan.is_plain and plan.is_decoded and placement.hosts == 1:
            size = stream.batch_size * plan.view.row_size()
            self.batch_shapes = _batch_shapes(plan)
            if self.batch_shapes:
                self.max_steps = min(max(1, _STACK_BYTES // size), _MAX_STEPS)
            self.host_fields = [name for name in plan.view.fields if name not in self.batch_shapes]

    def take(self, step: int, count: int, capacity: int) -> tuple[Any, int]:
        if self._fault is not None:
            raise self._fault
        batch, self.host_fields = device_fields(self._reader.get(step))
        if self._plan.batch_transform is not None:
            return {name: self._put_field(name, rows) for name, rows in batch.items()}, 1
        if capacity > 1:
            batches = [batch]
            try:
                for later in range(step + 1, step + count):
                    batches.append(device_fields(self._reader.get(later))[0])
            except Exception as error:  # it waits for its own step
                self._fault, count = error, len(batches)
            batch = {name: _stack([b[name] for b in batches], capacity) for name in batch}
        return self._placement.put_batch(batch, self.batch_size, int(capacity > 1)), count

    def _put_field(self, name: str, rows: np.ndarray) -> Any:
        """A result of `batch_transform`, whose leading axis has a length of its own."""
        placement = self._placement
        length = len(rows) * self.batch_size // len(placement.slots(self.batch_size))
        if length % placement.count:
            raise ValueError(
                f"batch_transform gave {name!r} a leading axis of {length}, which does not divide "
                f"among {placement.count} devices. Pad it, or return one group for each device."
            )
        return placement.put_batch(rows, length)

    def batch_at(self, step: int) -> Arrays:
        return device_fields(self._reader.peek(step))[0]

    def close(self) -> None:
        self._reader.close()


def _batch_shapes(plan: Plan) -> Arrays:
    return {
        name: jax.ShapeDtypeStruct(
            (plan.batch_size, *field.shape),
            jax.dtypes.canonicalize_dtype(field.dtype.newbyteorder("=")),
        )
        for name, field in plan.view.spec.items()
        if is_dense(field) and field.dtype.kind not in "USTMm"
    }


def _stack(arrays: Any, capacity: int) -> np.ndarray:
    stacked = np.zeros((capacity, *arrays[0].shape), arrays[0].dtype)
    np.stack(arrays, out=stacked[: len(arrays)])
    return stacked


class Resident(Feed):
    """Keeps the stream's rows on the device and sends only their numbers."""

    max_steps = _MAX_STEPS

    def __init__(self, stream: Stream, placement: Placement) -> None:
        self.batch_size, self._plan = stream.batch_size, stream._plan
        self._slots = placement.slots(stream.batch_size)
        view = self._plan.view
        dense = tuple(name for name, field in view.spec.items() if is_dense(field))
        self.host_fields = [name for name in view.fields if name not in dense]
        self._view = view = dataclasses.replace(view, fields=dense)
        self.batch_shapes = _batch_shapes(self._plan)
        self.resident = upload(
            lambda rows: device_fields(view.read(rows))[0],
            len(view.rows),
            view.row_size(),
            placement,
        )
        self._first, self._indices_by_step = 0, np.empty((0, 0), np.int32)

    def take(self, step: int, count: int, capacity: int) -> tuple[Any, int]:
        known = len(self._indices_by_step)
        if not self._first <= step <= self._first + known - capacity:
            ahead = max(capacity, min(2 * known, _ORDER_POSITIONS // self.batch_size))
            self._first = step
            self._indices_by_step = self._plan.indices(step, ahead, self._slots).astype(np.int32)
        at = step - self._first
        return self._indices_by_step[at if capacity == 1 else slice(at, at + capacity)], count

    def batch_at(self, step: int) -> Arrays:
        return device_fields(self._view.read(self._plan.indices(step, 1, self._slots)[0]))[0]

    def close(self) -> None:
        self.resident = None


class IteratorFeed(Feed):
    """Takes one batch per step from any iterator, on the calling thread, never ahead.

    Every host's iterator gives the same whole batches. Asking the others at each step whether
    theirs has ended would drain the devices, so one that has repeats its last batch, not `LIVE`.
    """

    def __init__(self, batches: Iterable[Any], placement: Placement) -> None:
        self._batches, self._placement = iter(batches), placement
        self.host_fields = []
        self.shapes = len(batches._passes) if isinstance(batches, Batches) else 1
        self._latest: Arrays = {}
        self._small: dict[int, Arrays] = {}
        self._sent: Arrays = {}
        #: The values of `LIVE`, by whether this host has a batch.
        self._live = {b: placement.host_flags(b) for b in (False, True) if placement.hosts > 1}

    def take(self, step: int, count: int, capacity: int) -> tuple[Any, int]:
        batch = next(self._batches, self)
        if self._sent and batch is self:
            return self._sent | {LIVE: self._live[False]}, 1
        if not self._sent and self._placement.any_host(batch is self):
            return None, 0
        if not self._live:
            return self._send(step, batch), 1
        self._sent = self._send(step, batch)
        return self._sent | {LIVE: self._live[True]}, 1

    def _send(self, step: int, batch: Any) -> Arrays:
        placement = self._placement
        batch, self.host_fields = device_fields(batch)
        rows = {name: len(x) for name, x in batch.items() if x.ndim}
        if len(set(rows.values())) > 1:
            raise ValueError(f"At step {step} the batch's fields differ in length: {rows}.")
        self.batch_size = next(iter(rows.values()), 1)
        if placement.hosts > 1 and not self._latest:
            sums = {k: zlib.crc32(np.asarray(x).tobytes()) for k, x in batch.items() if is_local(x)}
            placement.agree({"the iterable's first batch": sums})
        # The step runs later, and the iterator may fill the same buffer again.
        self._latest = batch = {
            name: x if isinstance(x, jax.Array) else x.copy() for name, x in batch.items()
        }
        self._small[step] = {
            name: x for name, x in batch.items() if x.nbytes <= _REMEMBERED_FIELD_BYTES
        }
        if placement.mesh is None:
            return batch
        # A batch that doesn't divide, such as the last of a pass, goes whole to every device.
        divides = self.batch_size % placement.count == 0
        split = placement.batch_sharding() if divides else placement.replicated
        return {k: move(x, split if x.ndim else placement.replicated) for k, x in batch.items()}

    def batch_at(self, step: int) -> Arrays:
        # Labels are small and were kept. Zeros stand in for the large fields.
        small = self._small[step]
        rows = next((len(x) for x in small.values() if x.ndim), self.batch_size)
        return {
            name: small[name] if name in small else np.zeros((rows, *x.shape[1:]), x.dtype)
            for name, x in self._latest.items()
        }

    def forget(self) -> None:
        self._small.clear()


def open_feed(stream: Any, placement: Placement, resident: bool | str) -> Feed:
    """The fastest feed that the data and the `resident` switch allow."""
    if not isinstance(stream, Stream):
        return IteratorFeed(stream, placement)
    plan = stream._plan
    view, dense = plan.view, [f for f in plan.view.spec.values() if is_dense(f)]
    obstacles = {
        "the stream has a transform": plan.transform is not None,
        "the stream has buckets or a batch_transform": not plan.is_plain,
        "there are several hosts": placement.hosts > 1,
        "there are 2**31 rows or more": len(view.rows) >= 2**31,
        "no field is a numeric array": not dense,
    }
    if resident is True and any(obstacles.values()):
        why = next(reason for reason, holds in obstacles.items() if holds)
        raise ValueError(f'The data can\'t be resident: {why}. Pass resident="auto".')
    if resident is False or any(obstacles.values()):
        return Streamed(stream, placement)
    size = len(view.rows) * sum(row_bytes(field) for field in dense)
    if resident is True or size <= _RESIDENT_FRACTION * free_memory(placement):
        plan.prepare()
        if resident is True:
            return Resident(stream, placement)
        if view.is_decoded:
            return _resident_if_it_fits(stream, placement)
    return Streamed(stream, placement)


def _resident_if_it_fits(stream: Stream, placement: Placement) -> Feed:
    fallback = functools.partial(_stream_instead, stream, placement)
    try:
        feed = Resident(stream, placement)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return fallback()
    feed.fallback = fallback
    return feed


def _stream_instead(stream: Stream, placement: Placement) -> Feed:
    log.warning(
        "The device ran out of memory with the data on it, so the batches are streamed instead. "
        "Pass resident=False to stream from the start."
    )
    return Streamed(stream, placement)
