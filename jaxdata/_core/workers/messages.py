"""Values on their way to and from our own worker processes, which share this machine's files.

A value is pickled into a new file in shared memory. Its large arrays lie beside the pickle, and are
mapped rather than read. No file is written twice, so a delivered array is never overwritten.
"""

import contextlib
import functools
import io
import os
import pickle
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from jaxdata._core.cache.memory_map import map_file
from jaxdata._core.workers.pickling import Cloudpickled, by_reference

# With loky's wrapping, this fits the 4,096 bytes that Linux writes to a pipe in one piece.
_INLINE_BYTES = 3000
# Smaller arrays are copied, so that keeping a batch's labels doesn't keep its images.
_BUFFER_BYTES = 64 << 10
# XLA takes a buffer without a copy if it is aligned to this.
_ALIGNMENT = 64


class Message(NamedTuple):
    """A small pickle itself, or a file and the (start, stop) of the pickle and of each array."""

    data: bytes = b""
    path: str = ""
    spans: tuple[tuple[int, int], ...] = ()

    def discard(self) -> None:
        """Delete the file. What is mapped from it stays valid."""
        with contextlib.suppress(OSError):
            os.unlink(self.path)


def dump(value: Any, folders: Sequence[str], sent: Mapping[int, Message] | None = None) -> Message:
    """Write a value to the first folder with room. `sent` has earlier messages, by `id`."""
    parts: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _BUFFER_BYTES:
            return True
        parts.append(buffer.raw())
        return False

    pickled = io.BytesIO()
    _Pickler(pickled, in_band, sent or {}).dump(value)
    if not parts and pickled.tell() <= _INLINE_BYTES:
        return Message(pickled.getvalue())
    parts.insert(0, pickled.getbuffer())
    for folder in folders[:-1]:
        with contextlib.suppress(OSError):
            return _write(parts, folder)
    return _write(parts, folders[-1])


def load(message: Message, last: bool = False) -> Any:
    """The value of a message, with arrays that may be written to. The `last` reader deletes it."""
    if not message.path:
        return pickle.loads(message.data)
    try:
        data = map_file(message.path, copy=True)
    finally:
        if last:
            message.discard()
    pickled, *buffers = (data[start:stop].data for start, stop in message.spans)
    return pickle.loads(pickled, buffers=buffers)


@functools.lru_cache(maxsize=1)
def _shared(message: Message) -> Any:
    return load(message)


def _same(value: Any) -> Any:
    return value


def _write(parts: list[memoryview], folder: str) -> Message:
    path, spans = os.path.join(folder, uuid.uuid4().hex), []
    try:
        # Written rather than mapped: full shared memory is then an error, not a SIGBUS.
        with open(path, "wb") as file:
            for part in parts:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                spans.append((file.tell(), file.tell() + part.nbytes))
                file.write(part)
    except BaseException:
        Message(path=path).discard()
        raise
    return Message(path=path, spans=tuple(spans))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, in_band: Any, sent: Mapping[int, Message]) -> None:
        super().__init__(file, 5, in_band)
        self._sent = sent

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._sent:
            return _shared, (self._sent[id(value)],)
        if isinstance(value, Cloudpickled):  # so that a closure's arrays are shared too
            return _same, (value.value,)
        is_array = type(value) in (np.ndarray, np.memmap)
        if is_array and value.nbytes >= _BUFFER_BYTES and not value.dtype.hasobject:
            sent = by_reference(value, temporary=True)
            if sent is not value:
                return _same, (sent,)
            if not value.flags.forc:
                return _same, (np.ascontiguousarray(value),)
        return super().reducer_override(value)
