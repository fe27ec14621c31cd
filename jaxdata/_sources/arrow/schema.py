"""The fields of an Arrow schema, with what Hugging Face's features add to it."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from jaxdata._core.fields import PICTURES, Field, Shape

_LIST_FEATURES = ("List", "LargeList", "Sequence")
_ARRAY_FEATURES = ("Array2D", "Array3D", "Array4D", "Array5D")
_CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
# A float64 tells apart all decimals of this many digits.
_FLOAT_DIGITS = 15


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Where in a table one field's items are.

    Attributes:
        column: The column at the top level.
        members: The struct member to take at each struct on the way down.
        depth: The number of lists on the way down.
        field: The value of a row, or None where the column's type has none to give.
        encoded: Whether each item is an image file.
    """

    column: str
    members: tuple[str, ...]
    depth: int
    field: Field | None
    encoded: bool = False


def is_list(kind: pa.DataType) -> bool:
    """Whether a plain type is any kind of list."""
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def is_file(kind: pa.DataType) -> bool:
    """Whether a type is the struct in which Hugging Face keeps an image or a sound."""
    return types.is_struct(kind) and {member.name for member in kind} == {"bytes", "path"}


def plain_type(kind: pa.DataType, large: bool = False) -> pa.DataType:
    """The type without extensions, dictionaries, maps and views; `large` for 64-bit offsets."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type, large)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type, True)
    if types.is_struct(kind):
        return pa.struct([(member.name, plain_type(member.type, large)) for member in kind])
    if types.is_map(kind):
        pair = pa.struct([("key", kind.key_type), ("value", kind.item_type)])
        return pa.list_(plain_type(pair, large))
    if types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type, large), kind.list_size)
    if is_list(kind):
        make = pa.large_list if large or types.is_large_list(kind) else pa.list_
        return make(plain_type(kind.value_type, large))
    if types.is_string_view(kind) or (large and types.is_string(kind)):
        return pa.large_string()
    if types.is_binary_view(kind) or (large and types.is_binary(kind)):
        return pa.large_binary()
    return kind


def item_dtype(kind: pa.DataType) -> Any:
    """The dtype of a plain type that is neither list nor struct, or None if there is none."""
    if types.is_string(kind) or types.is_large_string(kind):
        return str
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return bytes
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "iu"[types.is_unsigned_integer(kind)]
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    if types.is_time(kind) or types.is_duration(kind):
        return np.dtype(f"m8[{kind.unit}]")
    if types.is_decimal(kind):
        return np.dtype(float) if kind.precision <= _FLOAT_DIGITS else str
    return None


def features_of(schema: pa.Schema) -> dict[str, Any]:
    """Hugging Face's description of the columns, which is often absent. Raises ValueError."""
    try:
        stored = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        return dict(stored.get("info", {}).get("features") or {})
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"its Hugging Face metadata is not valid ({error})") from None


def leaves_of(schema: pa.Schema, features: Mapping[str, Any]) -> dict[str, Leaf]:
    """The schema's leaves, by their path joined with "/". Raises ValueError."""
    found: dict[str, Leaf] = {}
    for column in schema:
        if re.fullmatch(r"__index_level_\d+__", column.name):  # pandas' row labels
            continue
        for leaf in _leaves(column.type, features.get(column.name), (column.name,), ()):
            name = "/".join((leaf.column, *leaf.members))
            if name in found:
                raise ValueError(f"two columns are both named {name!r}")
            found[name] = leaf
    return found


def _leaves(
    kind: pa.DataType, feature: Any, path: tuple[str, ...], lengths: Shape
) -> Iterator[Leaf]:
    if isinstance(feature, list):  # the oldest way to write a list
        feature = {"_type": "List", "feature": feature[0] if feature else None}
    feature = feature if isinstance(feature, dict) else {}
    name, here = feature.get("_type"), Leaf(path[0], path[1:], len(lengths), None)
    if name in _ARRAY_FEATURES:
        first, *rest = feature["shape"]
        inner = {"_type": name, "shape": rest} if rest else None
        name, feature = "List", {"feature": inner, "length": first}
    if isinstance(kind, pa.FixedShapeTensorType) and _is_row_major(kind):
        field = _field((*lengths, *kind.shape), item_dtype(kind.value_type))
        yield dataclasses.replace(here, depth=len(lengths) + 1, field=field)
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(kind.storage_type, {**feature, "_type": name}, path, lengths)
    elif types.is_dictionary(kind) or types.is_map(kind):
        yield from _leaves(plain_type(kind), feature, path, lengths)
    elif name == "Image" and feature.get("decode", True) and is_file(kind):
        shape = (*lengths, None, None, _CHANNELS.get(feature.get("mode") or ""))
        yield dataclasses.replace(here, field=Field(shape, np.uint8, kind="image"), encoded=True)
    elif types.is_struct(kind):
        if name == "Sequence":  # of a dict, which is stored as a struct of lists
            feature = {k: {**feature, "feature": v} for k, v in feature["feature"].items()}
        for member in kind:
            yield from _leaves(member.type, feature.get(member.name), (*path, member.name), lengths)
    elif is_list(kind):
        feature = feature if name in _LIST_FEATURES else {}
        length = kind.list_size if types.is_fixed_size_list(kind) else feature.get("length")
        yield from _leaves(kind.value_type, feature.get("feature"), path, (*lengths, length))
    else:
        names = feature.get("names") if name == "ClassLabel" and types.is_integer(kind) else None
        field = _field(lengths, item_dtype(plain_type(kind)), names)
        yield dataclasses.replace(here, field=field)


def _is_row_major(kind: Any) -> bool:
    return not kind.permutation or kind.permutation == sorted(kind.permutation)


def _field(shape: Shape, dtype: Any, names: Any = None) -> Field | None:
    if dtype is None:
        return None
    field = Field(shape, dtype, names=names)
    picture = field.dtype == np.uint8 and len(shape) == 3 and shape[2] in (1, 3, 4)
    return dataclasses.replace(field, kind="image") if picture and not names else field


def list_lengths(leaf: Leaf, field: Field) -> Shape:
    """The length that `field` asks of each list. The innermost may stand for several axes."""
    if leaf.encoded or len(field.shape) == leaf.depth:
        return field.shape[: leaf.depth]
    inner: Any = field.shape[leaf.depth - 1 :]
    return (*field.shape[: leaf.depth - 1], math.prod(inner))


def declare(name: str, leaf: Leaf, field: Field) -> Leaf:
    """The leaf as `spec=` describes it, or a ValueError if it can't be read that way."""
    stored = leaf.field or field
    rank, depth = len(field.shape), leaf.depth
    encoded = field.kind in PICTURES and (leaf.encoded or stored.kind == "bytes")
    if encoded:
        fitting = rank == depth + 3
    else:
        reshaped = rank > depth > 0 and None not in field.shape[depth - 1 :]
        kinds = {stored.dtype.kind, field.dtype.kind}
        parsed = stored.kind == "text" and (field.names is not None or field.dtype.kind == "f")
        alike = kinds <= set("biuf") or (
            len(kinds) == 1 and (kinds != {"O"} or stored.kind == field.kind)
        )
        fitting = not leaf.encoded and (rank == depth or reshaped) and (alike or parsed)
    if not fitting:
        raise ValueError(f"spec= gives {name!r} as {field}, but the data holds {stored}.")
    was = {label: i for i, label in enumerate(stored.names or ())}
    if moved := [label for i, label in enumerate(field.names or ()) if was.get(label, i) != i]:
        raise ValueError(
            f"spec= gives the class {moved[0]!r} of {name!r} another id than the {was[moved[0]]} "
            "that it is stored with. List the names in their stored order."
        )
    if field.default is not None:
        try:
            default_items(field)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The default of {name!r} is no value of {field}: {error}.") from None
    return dataclasses.replace(leaf, field=field, encoded=encoded)


def default_items(field: Field) -> np.ndarray:
    """The field's default, flat: one item, or all those of a value of fixed shape."""
    default = field.default
    if field.names and isinstance(default, str):
        default = field.names.index(default)
    given = np.array(default, object if field.dtype == object else None)
    items = given.astype(field.dtype)
    if field.dtype == object:
        wrong = not all(isinstance(x, str if field.kind == "text" else bytes) for x in given.flat)
    else:
        wrong = field.dtype.kind in "biu" and bool((items != given).any())
    if wrong:
        raise ValueError(f"it can't hold {default!r}")
    shape: Any = () if None in field.shape or not items.ndim else field.shape
    return np.broadcast_to(items, shape).reshape(-1)
