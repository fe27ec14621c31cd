"""`Dataset.pad`."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, unknown, whole_number
from jaxdata._core.fields import Batch, Field, as_value, check_fields, is_flat, items_of
from jaxdata._core.fingerprint import digest
from jaxdata._core.source import STRICT, Decoding
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper


class Padded(Wrapper):
    """Variable-length fields brought to a fixed length, beside their true lengths."""

    def __init__(
        self,
        view: View,
        lengths: Mapping[str, Any],
        truncate: bool = False,
        value: Any = None,
        side: str = "right",
    ) -> None:
        super().__init__(view)
        if not isinstance(lengths, Mapping):
            raise TypeError(f"pad needs a mapping such as {{'tokens': 128}}, got {lengths!r}.")
        if side not in ("right", "left"):
            raise ValueError(unknown("side", side, ("right", "left")))
        self._truncate, self._left = truncate, side == "left"
        spec = dict(view.spec)
        self._made_from: dict[str, str] = {}
        for group, length in lengths.items():
            for name in check_fields([group], view.spec):
                made = self._fields(name, length)
                spec |= made
                self._made_from |= dict.fromkeys(made, name)
        self.spec = spec
        padded = dict.fromkeys(self._made_from.values())
        if not isinstance(value, Mapping):
            value = {} if value is None else dict.fromkeys(padded, value)
        given = {name: value[key] for key in value for name in check_fields([key], padded)}
        self._values = {name: _pad_value(name, given[name], spec[name]) for name in given}
        self.only_copies = all(is_flat(view.spec[name]) for name in padded)

    @functools.cached_property
    def fingerprint(self) -> str:
        values = [{name: repr(value) for name, value in self._values.items()}] * bool(self._values)
        return digest(
            self.view.fingerprint(), bool(self._truncate), *values, *["left"] * self._left
        )

    def _fields(self, name: str, length: Any) -> dict[str, Field]:
        field = self.view.spec[name]
        sizes = list(length) if isinstance(length, Sequence) else [length]
        free = field.shape.count(None)
        if not free or len(sizes) != free:
            raise ValueError(
                f"{name!r} is {field}, with {free} lengths that vary; pad got {len(sizes)}. "
                "Give one length for each."
            )
        if self._left and None in field.shape[1:]:
            raise ValueError(f'side="left" pads only a first axis, but {name!r} is {field}.')
        shape = [whole_number("length", sizes.pop(0)) if n is None else n for n in field.shape]
        added = {f"{name}_length": Field(() if free == 1 else (free,), np.int64)}
        added |= {f"{name}_mask": Field(tuple(shape[:1]), bool)} if self._left else {}
        for taken in added.keys() & self.view.spec.keys():
            raise ValueError(f"pad would overwrite the field {taken!r}; drop it with select.")
        return {name: dataclasses.replace(field, shape=tuple(shape)), **added}

    def changes(self, field: str) -> bool:
        return field in self._made_from

    def input_fields(self, fields: Sequence[str]) -> Sequence[str]:
        return list(dict.fromkeys(self._made_from.get(name, name) for name in fields))

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        needed, source, inner = self.input_fields(fields), self.view.source, self.source_rows(rows)
        padded = [name for name in needed if self.changes(name)]
        # From a flat column, the items come without an array for each row.
        flat = [n for n in padded if is_flat(source.spec[n]) and source.is_decoded(inner, [n])]
        rest = [name for name in needed if name not in flat]
        batch = super().read(rows, rest, decoding._replace(decode_images=True, borrowed=()))
        for name in padded:
            if name in flat:
                lengths = self._fitted(name, source.lengths(inner, [name])[name], rows)
                items = source.read_spans(inner, [name], np.zeros_like(lengths), lengths)[name]
            elif None not in source.spec[name].shape[1:]:
                values = batch[name]
                lengths = self._fitted(name, np.fromiter(map(len, values), np.int64), rows)
                cut = (
                    [v[:n] for v, n in zip(values, lengths, strict=True)]
                    if self._truncate
                    else values
                )
                items = items_of(cut, source.spec[name])
            else:
                batch |= self._pad_nested(name, batch[name], rows)
                continue
            batch |= self._pad_items(name, items, lengths)
        return {name: batch[name] for name in fields}

    def _filled(self, name: str, count: int) -> np.ndarray:
        field = self.spec[name]
        # -1 is "no label", where 0 would be a real class.
        default = {"text": "", "bytes": b"", "label": -1}.get(field.kind, 0)
        shape: Any = (count, *field.shape)
        return np.full(shape, self._values.get(name, default), field.dtype)

    def _fitted(self, name: str, lengths: np.ndarray, rows: np.ndarray) -> np.ndarray:
        limit, *item = self.spec[name].shape
        if not self._truncate and len(over := np.flatnonzero(lengths > limit)):
            raise self._too_long(name, (int(lengths[over[0]]), *item), rows[over[0]])
        return np.minimum(lengths, limit)  # type: ignore[arg-type]

    def _too_long(self, name: str, shape: tuple, row: int) -> DataError:
        return self.locate(row).error(
            f"{name!r} has shape {shape}, more than {self.spec[name].shape}. Pad to a greater "
            "length, or pass truncate=True."
        )

    def _pad_items(self, name: str, items: np.ndarray, lengths: np.ndarray) -> Batch:
        column = self._filled(name, len(lengths))
        places = np.arange(column.shape[1], dtype=np.int32)[:: -1 if self._left else 1]
        real = places < lengths.astype(np.int32)[:, None]
        column[real] = items
        return {name: column, f"{name}_length": lengths} | (
            {f"{name}_mask": real} if self._left else {}
        )

    def _pad_nested(self, name: str, values: np.ndarray, rows: np.ndarray) -> Batch:
        column = self._filled(name, len(rows))
        shape = column.shape[1:]
        extents = np.zeros((len(rows), len(shape)), np.int64)
        for i, value in enumerate(values):
            _place(value, column[i], extents[i])
            if not self._truncate and (extents[i] > shape).any():
                raise self._too_long(name, tuple(extents[i].tolist()), rows[i])
        free = [axis for axis, n in enumerate(self.view.spec[name].shape) if n is None]
        lengths = np.minimum(extents, shape)[:, free]
        return {name: column, f"{name}_length": lengths[:, 0].copy() if len(free) == 1 else lengths}


def _pad_value(name: str, value: Any, field: Field) -> Any:
    given = as_value(value.encode() if field.kind == "bytes" and isinstance(value, str) else value)
    if not given.ndim and (given.dtype == object) == (field.dtype == object):
        with np.errstate(all="ignore"):
            cast = given.astype(field.dtype)
        if field.dtype.kind not in "iub" or cast == given:
            return cast.item()
    raise ValueError(f"Can't pad {name!r} with {value!r}, which does not fit {field}.")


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


def refuse_padding(operation: str, names: Iterable[str], spec: Mapping[str, Field]) -> None:
    """Raise if an operation would take the padding that `pad` or `pack` added for items."""
    for name in names:
        marked = f"{name}_length" in spec or f"{name}_segment_ids" in spec
        if marked and spec[name].shape[:1] not in ((), (None,)):
            raise ValueError(
                f"{name!r} is already padded or packed, and {operation} would take its padding "
                f"for items. Call {operation} on the dataset from before that."
            )
