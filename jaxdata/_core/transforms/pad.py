"""`Dataset.pad`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import whole_number
from jaxdata._core.fields import (
    Batch,
    Field,
    check_fields,
)
from jaxdata._core.fingerprint import digest
from jaxdata._core.source import STRICT, Decoding
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper


class Padded(Wrapper):
    """Variable-length fields brought to a fixed length, beside their true lengths."""

    def __init__(self, view: View, lengths: Mapping[str, Any], truncate: bool) -> None:
        super().__init__(view)
        if not isinstance(lengths, Mapping):
            raise TypeError(f"pad needs a mapping such as {{'tokens': 128}}, got {lengths!r}.")
        self._truncate = truncate
        spec = dict(view.spec)
        self._padded: dict[str, str] = {}  # each new field, and the field it is made from
        for group, length in lengths.items():
            for name in check_fields([group], view.spec):
                spec[name], spec[f"{name}_length"] = self._fields(name, length)
                self._padded |= {name: name, f"{name}_length": name}
        self.spec = spec

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.view.fingerprint(), bool(self._truncate))

    def _fields(self, name: str, length: Any) -> tuple[Field, Field]:
        field = self.view.spec[name]
        sizes = list(length) if isinstance(length, Sequence) else [length]
        free = field.shape.count(None)
        if not free or len(sizes) != free:
            raise ValueError(
                f"{name!r} is {field}, with {free} lengths that vary; pad got {len(sizes)}. "
                "Give one length for each."
            )
        if f"{name}_length" in self.view.spec:
            raise ValueError(f"pad would overwrite the field '{name}_length'; drop it with select.")
        shape = [whole_number("length", sizes.pop(0)) if n is None else n for n in field.shape]
        counts = Field(() if free == 1 else (free,), np.int64)
        return dataclasses.replace(field, shape=tuple(shape)), counts

    def changes(self, field: str) -> bool:
        return field in self._padded

    def input_fields(self, fields: Sequence[str]) -> Sequence[str]:
        return list(dict.fromkeys(self._padded.get(name, name) for name in fields))

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        batch = super().read(rows, self.input_fields(fields), decoding._replace(decode_images=True))
        for name in [name for name in batch if name in self._padded]:
            batch[name], batch[f"{name}_length"] = self._pad(name, batch[name], rows)
        return {name: batch[name] for name in fields}

    def _pad(self, name: str, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        field = self.spec[name]
        shape: Any = field.shape
        # -1 is "no label", where 0 would be a real class.
        fill = {"text": "", "bytes": b"", "label": -1}.get(field.kind, 0)
        column = np.full((len(rows), *shape), fill, field.dtype)
        extents = np.zeros((len(rows), len(shape)), np.int64)
        for i, value in enumerate(values):
            _place(value, column[i], extents[i])
            if not self._truncate and (extents[i] > shape).any():
                raise self.locate(rows[i]).error(
                    f"{name!r} has shape {tuple(extents[i].tolist())}, "
                    f"more than {shape}. Pad to a greater length, or pass truncate=True."
                )
        free = [axis for axis, n in enumerate(self.view.spec[name].shape) if n is None]
        lengths = np.minimum(extents, shape)[:, free]
        return column, lengths[:, 0].copy() if len(free) == 1 else lengths


def _place(value: np.ndarray, out: np.ndarray, extent: np.ndarray) -> None:
    """Copy what fits of a value, nested or not, and raise `extent` to its size."""
    if value.ndim < out.ndim:
        extent[0] = max(extent[0], len(value))
        for item, target in zip(value, out, strict=False):
            _place(item, target, extent[1:])
    else:
        np.maximum(extent, value.shape, out=extent)
        corner = tuple(slice(min(pair)) for pair in zip(value.shape, out.shape, strict=True))
        out[corner] = value[corner]
