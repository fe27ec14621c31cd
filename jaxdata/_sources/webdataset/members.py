"""Members' bytes as values, by their last extension. Nothing is ever unpickled."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxdata._core.columns import parse_json
from jaxdata._core.errors import Locate
from jaxdata._core.fields import JSON, Field, describe, object_array, widen
from jaxdata._core.results import conform_column
from jaxdata._sources.npy import read_arrays
from jaxdata._sources.text.columns import json_column, parse_number
from jaxdata._sources.text.survey import ITEMS
from jaxdata._sources.webdataset.tar import MAX_MEMBER_BYTES

IMAGES = "jpg jpeg png bmp gif webp tif tiff avif ppm pgm pbm pnm img image".split()  # noqa: SIM905
ARRAYS = ("npy", "npz")
#: The fields of the types whose members need not be looked at.
PLAIN = {
    **dict.fromkeys(("txt", "text", "transcript", "json", "jsn"), Field((), str)),
    **dict.fromkeys(("cls", "cls2"), Field((), "int64", kind="label")),
    **dict.fromkeys(("index", "inx", "count"), Field((), "int64")),
}


def type_of(extension: str) -> str:
    """The last part of an extension, which says what a member holds."""
    return extension.rpartition(".")[2]


def infer_arrays(extension: str, sample: Iterable[Any], locate: Locate) -> dict[str, Field]:
    """The fields of .npy or .npz members. A damaged one is left for the read that needs it."""
    spec: dict[str, Field] = {}
    for i, data in enumerate(sample):
        try:
            with contextlib.suppress(ValueError):
                for name, value in _arrays(extension, data).items():
                    spec[name] = widen(spec.get(name) or describe(value), describe(value))
        except TypeError as error:
            raise locate(i).error(f"{error}. {_as_bytes(extension)}") from None
    if not spec:
        raise locate(0).error(f"NumPy finds no plain array in it. {_as_bytes(extension)}")
    return spec


def _as_bytes(extension: str) -> str:
    return f"To have its bytes, pass spec={{{extension!r}: 'bytes'}}."


def _arrays(extension: str, data: bytes) -> dict[str, np.ndarray]:
    """An .npy or .npz member's arrays, by field. Any fault is a ValueError."""
    try:
        arrays = read_arrays(data, MAX_MEMBER_BYTES)
        return {f"{extension}/{name}".rstrip("/"): array for name, array in arrays.items()}
    except Exception as error:  # NumPy and zipfile raise many kinds on damaged files
        raise ValueError(f"NumPy can't read it ({error})") from None


def decode(
    members: list[bytes], extension: str, name: str, field: Field, locate: Locate
) -> np.ndarray:
    """The column of one field that is no picture."""
    if field.kind == "bytes" and name == extension and not field.shape:
        return object_array(members)
    if field == JSON:
        return parse_json([data or "(empty)" for data in members], locate)
    arrays = type_of(extension) in ARRAYS
    if field.kind != "text" and not arrays:
        # An empty member is damage, and no missing value.
        texts = [data.decode(errors="replace").strip() or "(empty)" for data in members]
        numbers = [parse_number(text, json.loads) for text in texts]
        return json_column(numbers, (ITEMS,) * len(field.shape), name, field, locate)
    values: list[Any] = []
    try:
        for data in members:
            values.append(_arrays(extension, data)[name] if arrays else data.decode())
    except (KeyError, ValueError) as error:
        problem = f"it gives no such array: {error}" if arrays else "it is not UTF-8"
        raise locate(len(values)).error(f"{problem}. {_as_bytes(extension)}") from None
    if not arrays:
        return object_array(values)
    varying = f"jaxdata.Field({(None,) * len(field.shape)}, {field.dtype.name!r})"
    return conform_column(
        values, field, locate, f"If it varies, pass spec={{{name!r}: {varying}}}."
    )
