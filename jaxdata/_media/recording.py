"""What sounds and videos share: a file that acts as an array, and decodes only what is sliced."""

import contextlib
import dataclasses
import io
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Field
from jaxdata._core.source import FileVersion
from jaxdata._io import access

_MAX_BYTES = 2 << 30
TRUNCATED = "the file is truncated"


@dataclasses.dataclass
class Recording:
    """An undecoded value. A subclass gives `__len__`, `__getitem__` for slices, and `found`.

    Attributes:
        file: The bytes, or a local file of which only the needed parts are read.
        place: Where it is, for messages.
        field: As it was asked for, with None for the rate or size that the file decides.
            `found` is the same with those filled in.
    """

    file: bytes | FileVersion
    place: Location
    field: Field

    @property
    def shape(self: Any) -> tuple:
        """The shape of the whole."""
        return len(self), *self.found.shape[1:]

    @property
    def nbytes(self) -> int:
        """The size of the whole, decoded."""
        return math.prod(self.shape) * self.field.dtype.itemsize

    def __array__(self: Any, *_: Any, **__: Any) -> np.ndarray:
        return self[:]

    def __iter__(self: Any) -> Iterator[np.ndarray]:
        return iter(self[:])

    @contextlib.contextmanager
    def opened(self, faults: type[Exception]) -> Iterator[BinaryIO]:
        """The file. A ValueError, or one of a library's `faults`, is blamed on it."""
        given = self.file
        with (
            access.reading(self.place.text),
            io.BytesIO(given) if isinstance(given, bytes) else open(given.path, "rb") as file,
        ):
            try:
                yield file
            except (faults, ValueError) as error:
                # The libraries' whole messages name the file object.
                reason = getattr(error, "strerror", getattr(error, "error_string", error))
                raise self.place.error(
                    f"the {self.field.kind} can't be decoded: {str(reason).rstrip('.')}. Replace "
                    "the file, or leave it out with drop_damaged()."
                ) from None
            finally:
                if isinstance(given, FileVersion):
                    access.check_unchanged(given)

    def allocate(self, *shape: int) -> np.ndarray:
        """Zeros, unless a header claims more than the limit."""
        if math.prod(shape) * self.field.dtype.itemsize > _MAX_BYTES:
            raise self.place.error(
                f"{self.field.dtype}{list(shape)} is over the limit of 2 GiB to decode at once. "
                f"Read parts of it, with a transform from jaxdata.{self.field.kind}."
            )
        return np.zeros(shape, self.field.dtype)
