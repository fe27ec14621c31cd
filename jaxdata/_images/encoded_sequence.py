"""A sequence of images that is left encoded, such as a video's frames."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._core.fields import Field, collate, fits, object_array, stack_frames
from jaxdata._images.codec import Encoded


class EncodedSequence(Encoded):
    """A writer copies its items; any other reader calls `decode`, as for a single image."""

    def __init__(self, items: np.ndarray, field: Field) -> None:
        self._items, self._field = items, field
        self.shape: Any = (len(items), *field.shape[1:])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def decode(self, **shortcuts: Any) -> np.ndarray:
        """The value that an ordinary read gives."""
        inner = dataclasses.replace(self._field, shape=self._field.shape[1:])
        parts = [
            (item if isinstance(item, Encoded) else EncodedSequence(item, inner)).decode()
            for item in self
        ]
        if inner.kind == "video" and None in inner.shape:
            return stack_frames(object_array(parts))
        alike = all(fits(part.shape, inner.shape) for part in parts)
        return collate(parts, inner) if alike else object_array(parts)
