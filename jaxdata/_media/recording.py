"""What sounds and videos share: a file that acts as an array, and decodes only what is sliced."""

import contextlib
import dataclasses
import io
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from jaxdata._core.errors import FileAccessError, Location
from jaxdata._core.fields import stack_frames
from jaxdata._io import access

TRUNCATED = "the file is truncated"


@dataclasses.dataclass
class Recording:
    """An undecoded value.

    A subclass gives `__len__`, `__getitem__` for slices, and `scan` for the `header`.

    Attributes:
        file: The bytes, or the `FileVersion` of a local file, of which only the needed parts are
            read.
        place: Where it is, for messages.
        field: As it was asked for, with None for the rate or size that the file decides.
    """

    file: Any
    place: Location
    field: Any

    @property
    @cached(
        LRUCache(1 << 23, lambda header: np.size(header[0]) + 256),  # about 64 MB
        key=lambda self: (self.place, type(self), hash(self.file)),
        lock=threading.Lock(),
    )
    def header(self: Any) -> Any:
        """What the file tells without being decoded. That of recent files is kept."""
        return self.scan()

    @property
    def form(self: Any) -> tuple:
        """The rate and a frame's shape. Only a decoded frame tells which way up it is."""
        return self.field.sample_rate, self[:1].shape[1:]

    @property
    def shape(self: Any) -> tuple:
        """The shape of the whole."""
        return len(self), *self.form[1]

    @property
    def nbytes(self) -> int:
        """The size of the whole, decoded."""
        return math.prod(self.shape) * self.field.dtype.itemsize

    def __array__(self: Any, *_: Any, **__: Any) -> np.ndarray:
        return self[:]

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """The file, which is blamed for any error in the block."""
        if isinstance(self.file, bytes):
            with access.parsing(self.place):
                yield io.BytesIO(self.file)
        else:
            with access.parsing(self.place, self.file):
                yield access.RangeFile(self.file)

    def allocate(self, *shape: int) -> np.ndarray:
        """Zeros, unless a header claims more than the limit."""
        if math.prod(shape) * self.field.dtype.itemsize > access.MAX_BYTES:
            # The file may be sound and merely long, so it must not be dropped as damaged.
            raise FileAccessError(
                f"{self.place}: {self.field.dtype}{list(shape)} is over the limit of 2 GiB to "
                f"decode at once. Read parts of it, with jaxdata.{self.field.kind}.",
                path=self.place.path,
            )
        return np.zeros(shape, self.field.dtype)


@dataclasses.dataclass
class Frames(Recording):
    """A sequence whose `file` is an array of image files, which `decode(files, locate)` reads."""

    decode: Callable[..., np.ndarray]

    def __len__(self) -> int:
        return len(self.file)

    def __getitem__(self, part: slice) -> np.ndarray:
        frames = self.decode(self.file[part], lambda _: self.place)
        return stack_frames(frames) if frames.ndim == 1 else frames
