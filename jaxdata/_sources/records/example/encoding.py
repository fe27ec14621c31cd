"""From a column of a batch to the features of Examples: the inverse of `decoding`."""

import dataclasses
import json
from typing import Any

import numpy as np

from jaxdata._core.columns import split
from jaxdata._core.fields import PICTURES, Field, as_value, fits, object_array
from jaxdata._images import codec
from jaxdata._sources.records.example.layout import Layout, list_kind
from jaxdata._sources.records.example.proto import Feature, Features, RecordError, run_sums


class MisfitError(Exception):
    """A value that its field allows needs a more general layout. It gives the name, and that."""


def layout_for(name: str, field: Field, depth: int = 0) -> Layout:
    """The plainest layout for a field whose values are sequences nested `depth` deep."""
    shape, dtype = field.shape, field.dtype
    if field.kind in PICTURES and len(shape) >= 3 + depth and 0 not in shape:
        usual = dtype in (np.uint8, np.uint16) and shape[-1] in (1, 3, 4, None)
        if usual or (dtype == np.float32 and shape[-1] == 1 and len(shape) == 3):
            item = dataclasses.replace(field, shape=shape[-3:], default=None)
            return Layout(name, item, "image", shape[:-3])
    if depth and shape[depth:].count(None) == 1 and shape[depth] is None:
        depth += 1
    item = dataclasses.replace(field, shape=shape[depth:], default=None)
    shaped = bool(depth and None in item.shape) or (None in shape and 0 in item.shape)
    layout = Layout(name, item, lengths=shape[:depth], shaped=shaped)
    if dtype.kind in "Obiu" or (list_kind(dtype) == "float_list" and dtype.itemsize <= 4):
        return layout
    # A float_list holds float32, so wider floats are written twice: see `written_layouts`.
    key = f"{name}/exact" if dtype.kind == "f" else name
    return dataclasses.replace(layout, key=key, encoding="bytes")


def written_layouts(name: str, layout: Layout) -> list[Layout]:
    """The layout that is read back, after any that is there for other readers."""
    if layout.key == name:
        return [layout]
    return [dataclasses.replace(layout, key=name, encoding="none"), layout]


def encode(name: str, layout: Layout, column: np.ndarray) -> Features:
    """The features that hold one field of these rows."""
    counts = np.ones(len(column), np.int64)  # items in each record, at the depth reached
    features: Features = {}
    nesting: list[Feature] = []
    items = column
    for depth in range(len(layout.lengths)):
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        if depth:
            nesting.append(Feature(lengths, counts))
        counts = run_sums(lengths, counts)
        items = object_array([item for sequence in items for item in sequence])
    owners: Any = np.repeat(np.arange(len(column)), counts)
    for each in written_layouts(name, layout):
        features |= zip(each.length_keys, nesting, strict=True)
        if each.encoding == "image":
            files = [_image(each, item, owner) for item, owner in zip(items, owners, strict=True)]
            features[each.values_key] = Feature(object_array(files), counts)
        else:
            features |= _tensors(name, each, items, counts, owners)
    return features


def _image(layout: Layout, item: Any, owner: int) -> bytes:
    if not fits(item.shape, layout.item.shape):  # the size was inferred from a sample
        wider = dataclasses.replace(layout.item, shape=(None, None, layout.item.shape[-1]))
        if not fits(item.shape, wider.shape):
            raise RecordError(owner, f"{layout.key!r} has shape {item.shape}, not {layout.item}")
        raise MisfitError(layout.key, dataclasses.replace(layout, item=wider))
    if isinstance(item, codec.Encoded):
        if item.portable:
            return item.data
        item = item.decode()
    try:
        return codec.encode_png(item)
    except ValueError as error:
        raise RecordError(owner, f"{layout.key!r} can't be written as a PNG: {error}") from None


def _tensors(
    name: str, layout: Layout, items: np.ndarray, counts: np.ndarray, owners: np.ndarray
) -> Features:
    field, features = layout.item, {}
    arrays: Any = items
    if layout.lengths or None in field.shape or items.shape[1:] != field.shape:
        arrays = [_array(name, layout, *pair) for pair in zip(items, owners, strict=True)]
        sizes = np.array([array.size for array in arrays], np.int64)
        parts = [array.ravel() for array in arrays]
        flat = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, field.dtype), *parts])
    else:
        sizes, flat = np.full(len(items), items[:1].size), items.ravel()
    if layout.has_shapes:
        shapes = np.array([array.shape for array in arrays], np.int64).ravel()
        features[layout.shapes_key] = Feature(shapes, counts * len(field.shape))
    key = layout.values_key
    if layout.encoding == "bytes":
        data = flat.astype(field.dtype.newbyteorder("<"), copy=False).view(np.uint8).data
        values = object_array(split(data, sizes * field.dtype.itemsize))  # type: ignore[arg-type]
        return features | {key: Feature(values, counts)}
    if field.kind == "json":
        flat = map(json.dumps, flat)
    if field.dtype == object:
        flat = object_array(
            [_bytes(name, *pair) for pair in zip(flat, owners.repeat(sizes), strict=True)]
        )
    return features | {key: Feature(flat, run_sums(sizes, counts))}


def _array(name: str, layout: Layout, item: Any, owner: int) -> np.ndarray:
    array = item.decode() if isinstance(item, codec.Encoded) else as_value(item)
    field, depth = layout.item, len(layout.lengths)
    if array.dtype == object and array.ndim == 1 < len(field.shape):
        raise MisfitError(name, layout_for(name, layout.field(), depth + 1))
    if not fits(array.shape, field.shape):
        raise RecordError(owner, f"{name!r} has shape {array.shape}, not that of {field}")
    return array.astype(field.dtype, copy=False)


def _bytes(name: str, value: Any, owner: int) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if not isinstance(value, bytes):
        raise RecordError(owner, f"{name!r} holds {value!r:.80}, which is not text")
    return value
