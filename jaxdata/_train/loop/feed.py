"""The three ways that batches reach the step: streamed, resident, or from a plain iterator."""

import contextlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxdata._core.fields import is_dense, row_bytes
from jaxdata._core.stream.phases.phase import Phase
from jaxdata._core.stream.plan import Plan, read_batch
from jaxdata._core.stream.reader import Reader
from jaxdata._device.columns import upload
from jaxdata._device.dtypes import device_fields
from jaxdata._device.placement import Placement, checksum
from jaxdata._device.to_device import Sender
from jaxdata._train.step.batches import Arrays

# For backends that don't say how much memory they have, such as the CPU.
_DEFAULT_ROOM = 4 << 30
_RESIDENT_FRACTION = 0.25
_REMEMBERED_FIELD_BYTES = 1 << 16
# Streamed batches are stacked up to this size. Past it, sending them costs more than a dispatch.
_STACK_BYTES = 2 << 20
_MAX_STEPS = 32


def free_memory(placement: Placement) -> int:
    """Bytes unused on the fullest of this host's devices."""
    stats = [device.memory_stats() or {} for device in placement.replicated.addressable_devices]
    return min(s.get("bytes_limit", _DEFAULT_ROOM) - s.get("bytes_in_use", 0) for s in stats)


class Feed:
    """Gives the inputs of each dispatch, for one phase of a stream."""

    #: Whole columns on the device, of which `take` gives row numbers.
    resident: Any = None
    #: The steps that a dispatch can hold. Where this is 0, the loop chooses it.
    capacity = 0
    #: The most steps that are worth taking in one dispatch.
    max_steps = 1

    def __init__(self, phase: Phase, placement: Placement) -> None:
        self._plan, self._placement = phase.plan, placement
        #: Rows, over all hosts, in each batch of the latest `take`.
        self.batch_size = phase.plan.batch_size
        self._slots = placement.slots(self.batch_size)

    def take(self, step: int, count: int) -> tuple[Any, int]:
        """`Dispatch`'s inputs for up to `count` steps, and their count; 0 at the end."""
        raise NotImplementedError

    def batch_at(self, step: int) -> Arrays:
        """The batch of a step since the last `forget`, to be looked at on the host."""
        return device_fields(read_batch(self._plan, step, self._slots))

    def forget(self) -> None:
        """The steps so far went well."""

    def close(self) -> None:
        """Free threads and memory."""


class Streamed(Feed):
    """Reads a stream by step, with a reader of its own, so the user's stream never moves."""

    def __init__(self, phase: Phase, placement: Placement) -> None:
        super().__init__(phase, placement)
        self._reader, plan = Reader(phase, self._slots), phase.plan
        if plan.buckets or plan.batch_transform:
            self.capacity = 1  # the steps of one dispatch share a shape
        # Slower reads must overlap single steps. The clock sets the count, which hosts must share.
        if plan.is_plain and plan.is_decoded and placement.hosts == 1:
            size = plan.batch_size * plan.view.row_size()
            self.max_steps = min(_STACK_BYTES // size, _MAX_STEPS) or 1

    def take(self, step: int, count: int) -> tuple[Any, int]:
        batch = device_fields(self._reader.get(step))
        if self.capacity == 1:
            return self._placement.put_batch(batch), 1
        batches = [batch]
        with contextlib.suppress(Exception):  # it is met again when its own step is due
            for later in range(step + 1, step + count):
                batches.append(device_fields(self._reader.get(later)))
        stacked = {k: np.zeros((self.capacity, *x.shape), x.dtype) for k, x in batch.items()}
        for name, array in stacked.items():
            np.stack([each[name] for each in batches], out=array[: len(batches)])
        return [self._placement.put_batch(stacked, stacked=True)], len(batches)

    def close(self) -> None:
        self._reader.close()


class Resident(Feed):
    """Keeps the stream's rows on the device and sends only their numbers."""

    max_steps = _MAX_STEPS

    def take(self, step: int, count: int) -> tuple[Any, int]:
        if self.resident is None:
            self.resident = upload(self._plan.view, self._placement)
        indices = self._plan.indices(step, self.capacity, self._slots).astype(np.int32)
        return indices[0] if self.capacity == 1 else [indices], count

    def close(self) -> None:
        self.resident = None


class Iterated(Feed):
    """Takes one batch per step from any iterable, on the calling thread, never ahead.

    Every host's iterable gives the same whole batches. All stop when the first one ends.
    """

    capacity = 1

    def __init__(self, batches: Iterable, placement: Placement) -> None:
        self._stream, self._placement, self.batch_size = iter(batches), placement, 0
        # A batch that doesn't divide, such as the last of a pass, goes whole to every device.
        self._sender = Sender(placement.mesh, may_replicate=True)
        self._recent: dict[int, Arrays] = {}

    def take(self, step: int, count: int) -> tuple[Any, int]:
        placement, batch = self._placement, next(self._stream, self)
        if placement.any_host(batch is self):
            return None, 0
        batch = device_fields(batch)
        rows = {name: len(x) for name, x in batch.items() if x.ndim}
        if len(set(rows.values())) > 1:
            raise ValueError(f"At step {step} the batch's fields differ in length: {rows}.")
        if placement.hosts > 1 and not self.batch_size:
            placement.agree({"the iterable's first batch": jax.tree.map(checksum, batch)})
        self.batch_size = max(rows.values(), default=1)
        # The step runs later, and the iterator may fill the same buffer again.
        batch = {name: x if isinstance(x, jax.Array) else x.copy() for name, x in batch.items()}
        self._recent[step] = {name: _kept_if_small(x) for name, x in batch.items()}
        return self._sender.put(batch) if placement.mesh else batch, 1

    def batch_at(self, step: int) -> Arrays:
        return self._recent[step]

    def forget(self) -> None:
        self._recent.clear()


def _kept_if_small(array: Any) -> Any:
    """Labels are small, and explain most failures. Zeros that take no memory stand for the rest."""
    if array.nbytes <= _REMEMBERED_FIELD_BYTES:
        return array
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def obstacle_to_residence(plan: Plan, placement: Placement) -> str | None:
    """Why a plan's rows can't be gathered on the device, if they can't."""
    obstacles = {
        "the stream has a transform, buckets or a batch_transform": not plan.is_plain,
        'damaged="replace" must decode each batch to find its damaged rows, unless '
        "Dataset.drop_damaged leaves them out": plan.damaged == "replace"
        and not plan.view.is_decoded,
        "there are several hosts": placement.hosts > 1,
        "there are 2**31 rows or more": len(plan.view) >= 2**31,
        "no field is a numeric array": not any(map(is_dense, plan.view.spec.values())),
    }
    return next(filter(obstacles.get, obstacles), None)


def open_feed(phase: Phase, placement: Placement, resident: bool | str) -> Feed:
    """The fastest feed that the data and the `resident` switch allow."""
    plan, view = phase.plan, phase.plan.view
    plan.prepare()  # which may build a cache, and so make the rows decoded
    if resident == "auto":
        size = len(view) * sum(map(row_bytes, filter(is_dense, view.spec.values())))
        fits = size <= _RESIDENT_FRACTION * free_memory(placement)
        resident = fits and view.is_decoded and not obstacle_to_residence(plan, placement)
    return (Resident if resident else Streamed)(phase, placement)
