"""The fields of an Arrow schema, with what Hugging Face's features and `spec=` add to it."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from jaxdata._core.errors import Location
from jaxdata._core.fields import JSON, NO_FIELDS, PICTURES, Field, Shape, Spec, implied_kind
from jaxdata._sources.defaults import check_default

_DTYPES = {
    "bool": bool,
    "halffloat": "f2",
    "float": "f4",
    "double": "f8",
    "date32": "M8[D]",
    "date64": "M8[ms]",
    "string": str,
    "large_string": str,
    "binary": bytes,
    "large_binary": bytes,
    "fixed_size_binary": bytes,
}
_CHANNELS = {None: None, "L": 1, "RGB": 3, "RGBA": 4}
# A float64 tells apart all decimals of this many digits.
_FLOAT_DIGITS = 15
# Where pandas and Dask store row labels that have no name.
_ROW_LABELS = re.compile(r"__(index_level_\d+|null_dask_index)__")


class TableSchema(NamedTuple):
    """The columns of a file or a table, and Hugging Face's description of them, if any."""

    columns: pa.Schema
    features: dict[str, Any]
    place: Location

    @classmethod
    def of(cls, columns: pa.Schema, place: Location) -> "TableSchema":
        """A schema with the features that its metadata holds."""
        try:
            stored = json.loads((columns.metadata or {}).get(b"huggingface", b"{}"))
            return cls(columns, dict(stored.get("info", {}).get("features") or {}), place)
        except (ValueError, TypeError, AttributeError) as error:
            raise place.error(f"its Hugging Face metadata is not valid ({error}).") from None


class ArrowField(NamedTuple):
    """Where in a table one field's items are.

    Attributes:
        name: The field's name: the column's and those of the members, joined with "/".
        column: The column at the top level.
        place: The first file that has it.
        steps: The way down from the column: a struct's member by name, or None to enter a list.
        lengths: The length of each of those lists, where it is fixed.
        field: The value of a row, or None where the column's type has none to give.
        files: Whether each item is a file: its bytes, or a struct of `bytes` and `path`.
        is_inferred: Whether a sample of images chose their channels and dtype.
        problem: Why it can't be read unless `spec=` says how.
        conflicts: Whether not even `spec=` settles that.
        feature: For a whole column of JSON, Hugging Face's description of it.
    """

    name: str
    column: str
    place: Location
    steps: tuple[str | None, ...] = ()
    lengths: Shape = ()
    field: Any = None
    files: bool = False
    is_inferred: bool = False
    problem: str = ""
    conflicts: bool = False
    feature: Any = None

    @property
    def is_image(self) -> bool:
        """Whether the items are files to be decoded as images."""
        return self.files and self.field.kind in PICTURES


def is_list(kind: pa.DataType) -> bool:
    """Whether a plain type is any kind of list."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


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
    if kind == "string_view" or (large and kind == "string"):
        return pa.large_string()
    if kind == "binary_view" or (large and kind == "binary"):
        return pa.large_binary()
    return kind


def item_dtype(kind: pa.DataType) -> Any:
    """What `np.dtype` takes for a plain type that is neither list nor struct, if there is any."""
    if types.is_decimal(kind):
        return float if kind.precision <= _FLOAT_DIGITS else str
    if types.is_timestamp(kind):
        return f"M8[{kind.unit}]"
    if types.is_time(kind) or types.is_duration(kind):
        return f"m8[{kind.unit}]"
    return str(kind) if types.is_integer(kind) else _DTYPES.get(str(kind).partition("[")[0])


def fields_of(schema: TableSchema, spec: Spec = NO_FIELDS) -> dict[str, ArrowField]:
    """The schema's fields, by name. A column that `spec` gives as JSON stays whole."""
    fields = {}
    try:
        for column in schema.columns:
            top = ArrowField(column.name, column.name, schema.place)
            feature = schema.features.get(column.name)
            whole = spec.get(column.name) == JSON and [top._replace(field=JSON, feature=feature)]
            for found in whole or _walk(top, column.type, feature):
                if found.name in fields:
                    raise ValueError(f"two columns are both named {found.name!r}")
                if not _ROW_LABELS.fullmatch(column.name):
                    fields[found.name] = found
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise schema.place.error(f"{error}. Write the file again.") from None
    return fields


def _normalize(feature: Any) -> dict[str, Any]:
    """A feature of Hugging Face's, with its arrays and its oldest form of list as `List`."""
    if isinstance(feature, list):
        return {"feature": feature[0] if feature else None}
    if not isinstance(feature, dict):
        return {}
    if feature.get("_type") in ("Array2D", "Array3D", "Array4D", "Array5D"):
        first, *rest = feature["shape"]
        return {"feature": feature | {"shape": rest} if rest else None, "length": first}
    return feature


def parse_inner_json(value: Any, feature: Any) -> Any:
    """A value with the parts parsed that Hugging Face's feature `Json` keeps as text."""
    feature = _normalize(feature)
    if isinstance(value, list):
        return [parse_inner_json(item, feature.get("feature")) for item in value]
    if isinstance(value, dict):
        return {key: parse_inner_json(item, feature.get(key)) for key, item in value.items()}
    return json.loads(value) if value and feature.get("_type") == "Json" else value


def _walk(here: ArrowField, kind: pa.DataType, feature: Any) -> Iterator[ArrowField]:
    """The fields within a type that lies `here`."""
    feature = _normalize(feature)
    feature_type = feature.get("_type")
    if isinstance(kind, pa.FixedShapeTensorType):
        yield _tensor(next(_walk(here, kind.storage_type, None)), kind)
    elif isinstance(kind, pa.BaseExtensionType | pa.DictionaryType | pa.MapType):
        yield from _walk(here, plain_type(kind), feature)
    elif feature_type == "Image" and feature.get("decode", True) and is_file(kind):
        yield _image(here, feature.get("mode"))
    elif types.is_struct(kind):
        if feature_type == "Sequence":  # of a dict, which is stored as a struct of lists
            feature = {k: feature | {"feature": v} for k, v in feature["feature"].items()}
        for member in kind:
            inner = here._replace(name=f"{here.name}/{member.name}")
            if feature_type and is_file(kind) and member.name == "bytes":  # a sound or a video
                yield inner._replace(field=Field(here.lengths, bytes), files=True)
            else:
                inner = inner._replace(steps=(*here.steps, member.name))
                yield from _walk(inner, member.type, feature.get(member.name))
    elif is_list(kind):
        length = getattr(kind, "list_size", feature.get("length"))
        inner = here._replace(steps=(*here.steps, None), lengths=(*here.lengths, length))
        yield from _walk(inner, kind.value_type, feature.get("feature"))
    else:
        names = feature.get("names") if types.is_integer(kind) else None
        yield here._replace(field=_field(here.lengths, kind, names))


def _field(shape: Shape, kind: pa.DataType, names: Any = None) -> Field | None:
    dtype = item_dtype(plain_type(kind))
    return dtype and Field(
        shape, dtype, names=names, kind="" if names else implied_kind(shape, dtype)
    )


def _tensor(here: ArrowField, kind: Any) -> ArrowField:
    """A tensor's field, from that of the flat list in which it is stored."""
    shape, order, problem = (*here.lengths[:-1], *kind.shape), kind.permutation, ""
    # pyarrow and Arrow's specification read a permutation in opposite directions.
    if order and order != sorted(order):
        problem = (
            f"its axes are permuted, as {order}. To read it as it is stored, and transpose it "
            f"with map, pass spec={{{here.name!r}: "
            f"jaxdata.Field({shape}, '{item_dtype(kind.value_type)}')}}."
        )
    return here._replace(field=_field(shape, kind.value_type), problem=problem)


def _image(here: ArrowField, mode: str | None) -> ArrowField:
    shape, problem = (*here.lengths, None, None), ""
    if mode not in _CHANNELS:
        problem = (
            f"it asks for the image mode {mode!r}, but only 'L', 'RGB' and 'RGBA' are applied. "
            f"For RGB, pass spec={{{here.name!r}: "
            f"jaxdata.Field({(*shape, 3)}, 'uint8', kind='image')}}."
        )
    field = Field((*shape, _CHANNELS.get(mode)), "uint8", kind="image")
    return here._replace(field=field, files=True, problem=problem)


def unify(old: ArrowField | None, new: ArrowField) -> ArrowField:
    """A field that holds the values of two shards. What a shard lacks is null there."""
    if old is None or old.field is None:
        return new
    a, b = old.field, new.field or old.field
    difference = f"it is {a} here, but {b} in {new.place}"
    if new.field and (old.steps != new.steps or (a.names and b.names and a.names != b.names)):
        problem = (
            f"{difference}, with other class names or nesting. Read these files apart, or leave "
            "it out with fields=."
        )
        return old._replace(problem=problem, conflicts=True)
    # Each value is checked when it is read, so an integer that a float would round raises then.
    if {a.dtype.kind, b.dtype.kind} <= set("iuf") or a.dtype.kind == b.dtype.kind:
        dtype = np.promote_types(a.dtype, b.dtype)
        a, b = (dataclasses.replace(field, dtype=dtype) for field in (a, b))
    problem = (
        f"{difference}. Say what it is, as in spec={{{old.name!r}: 'str'}}, or leave it out with "
        "fields=."
    )
    return old._replace(field=a, problem=old.problem or (new.problem if a == b else problem))


def declare(found: ArrowField, field: Field) -> ArrowField:
    """A field as `spec=` describes it, or a ValueError if it can't be read that way."""
    if found.conflicts:
        return found
    name, stored = found.name, found.field or field
    rank, depth = len(field.shape), len(found.lengths)
    is_image = field.kind in PICTURES and (found.files or stored.kind == "bytes")
    if is_image:
        fits = rank == depth + 3
    else:
        reshaped = rank > depth > 0 and None not in field.shape[depth - 1 :]
        fits = not found.is_image and (rank == depth or reshaped) and _converts(stored, field)
    if not fits:
        raise ValueError(f"spec= gives {name!r} as {field}, but the data holds {stored}.")
    stored_ids = {label: i for i, label in enumerate(stored.names or ())}
    for i, label in enumerate(field.names or ()):
        if stored_ids.get(label, i) != i:
            raise ValueError(
                f"spec= gives the class {label!r} of {name!r} another id than the one that it "
                "is stored with. List the names in their stored order."
            )
    check_default(name, field)
    return found._replace(field=field, files=found.files or is_image, problem="")


def _converts(stored: Field, field: Field) -> bool:
    """Whether stored items can be read as a field's. Text may be class names or decimals."""
    if stored.kind == "text" and (field.names is not None or field.dtype.kind == "f"):
        return True
    if field.dtype == object:
        return field.kind in (stored.kind, "text", "json")
    kinds = {stored.dtype.kind, field.dtype.kind}
    return kinds <= set("biuf") or len(kinds) == 1
