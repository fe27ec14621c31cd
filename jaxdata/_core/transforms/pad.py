"""`Dataset.pad`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, one_of, whole_number
from jaxdata._core.fields import Batch, Field, as_value, check_fields, is_flat, items_of
from jaxdata._core.source import STRICT, Decoding
from jaxdata._core.transforms.checks import by_field, refuse_overwriting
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
        one_of("side", side, ("right", "left"))
        self.spec: dict[str, Field] = dict(view.spec)
        self._truncate, self._left = truncate, side == "left"
        padded = by_field(lengths, view.spec, "pad", "{'tokens': 128}") if lengths != {} else {}
        for name, length in padded.items():
            made = self._fields(name, length)
            self.spec |= made
            self.made_from |= dict.fromkeys(made, name)
        if not isinstance(value, Mapping):
            unmasked = (name for name in padded if not name.endswith("_loss_mask"))
            value = {} if value is None else dict.fromkeys(unmasked, value)
        values = {
            name: _pad_value(name, value[group], self.spec[name])
            for group in value
            for name in check_fields([group], padded)
        }
        for name in padded:
            self.spec[name] = dataclasses.replace(self.spec[name], default=values.get(name))
        self.only_copies = all(is_flat(view.spec[name]) for name in padded)
        self.marks: list[Any] = [bool(truncate)]
        if values:
            self.marks.append({name: repr(value) for name, value in values.items()})
        if self._left:
            self.marks.append("left")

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
        if self._left:
            added[f"{name}_mask"] = Field(tuple(shape[:1]), bool)
        refuse_overwriting("pad", added, self.view.spec)
        return {name: dataclasses.replace(field, shape=tuple(shape)), **added}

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
                values: Any = batch[name]
                lengths = self._fitted(name, np.fromiter(map(len, values), np.int64), rows)
                if self._truncate:
                    values = [value[:n] for value, n in zip(values, lengths, strict=True)]
                items = items_of(values, source.spec[name])
            else:
                batch |= self._pad_nested(name, batch[name], rows)
                continue
            batch |= self._pad_items(name, items, lengths)
        return {name: batch[name] for name in fields}

    def _fitted(self, name: str, lengths: np.ndarray, rows: np.ndarray) -> np.ndarray:
        limit, *item = self.spec[name].shape
        if not self._truncate:
            for i in np.flatnonzero(lengths > limit):
                raise self._too_long(name, (int(lengths[i]), *item), rows[i])
        return np.minimum(lengths, limit)  # type: ignore[arg-type]

    def _too_long(self, name: str, shape: tuple, row: int) -> DataError:
        return self.locate(row).error(
            f"{name!r} has shape {shape}, more than {self.spec[name].shape}. Pad to a greater "
            "length, or pass truncate=True."
        )

    def _pad_items(self, name: str, items: np.ndarray, lengths: np.ndarray) -> Batch:
        column = padding(self.spec[name], len(lengths))
        places = np.arange(column.shape[1], dtype=np.int32)[:: -1 if self._left else 1]
        real = places < lengths.astype(np.int32)[:, None]
        column[real] = items
        made = {name: column, f"{name}_length": lengths}
        return made | {f"{name}_mask": real} if self._left else made

    def _pad_nested(self, name: str, values: np.ndarray, rows: np.ndarray) -> Batch:
        column = padding(self.spec[name], len(rows))
        shape = column.shape[1:]
        extents = np.zeros((len(rows), len(shape)), np.int64)
        for i, value in enumerate(values):
            _place(value, column[i], extents[i])
            if not self._truncate and (extents[i] > shape).any():
                raise self._too_long(name, tuple(extents[i].tolist()), rows[i])
        free = [axis for axis, n in enumerate(self.view.spec[name].shape) if n is None]
        lengths = np.minimum(extents, shape)[:, free]
        return {name: column, f"{name}_length": lengths[:, 0].copy() if len(free) == 1 else lengths}


def padding(field: Field, count: int) -> np.ndarray:
    """Rows of what a field was padded with. `pad` notes a `value=` as its default."""
    # -1 is "no label", where 0 would be a real class.
    usual = {"text": "", "bytes": b"", "label": -1, "json": None}.get(field.kind, 0)
    shape: Any = count, *field.shape
    return np.full(shape, usual if field.default is None else field.default, field.dtype)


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
