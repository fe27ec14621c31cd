"""Members' bytes as values, by their last extension. Nothing is ever unpickled."""

import contextlib
import dataclasses
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import PICTURES, Field, describe, object_array, widen
from jaxdata._core.results import conform_column
from jaxdata._core.source import Decoding
from jaxdata._images import codec
from jaxdata._sources.text import columns
from jaxdata._sources.webdataset.tar import MAX_MEMBER_BYTES

Locate = Callable[[int], Location]

_IMAGES = ("jpg", "jpeg", "png", "bmp", "gif", "webp", "tif", "tiff", "avif", "img", "image")
_PLAIN = {
    **dict.fromkeys(("txt", "text", "transcript", "json", "jsn"), Field((), str)),
    **dict.fromkeys(("cls", "cls2"), Field((), np.int64, kind="label")),
    **dict.fromkeys(("index", "inx", "count"), Field((), np.int64)),
}


def _type(extension: str) -> str:
    return extension.rpartition(".")[2]


def needs_sample(extension: str) -> bool:
    """Whether the fields of this extension depend on what its members hold."""
    return _type(extension) in (*_IMAGES, "npy", "npz")


def infer(extension: str, sample: Sequence[bytes], locate: Locate) -> dict[str, Field]:
    """The fields of an extension. A damaged member is left for the read that needs it."""
    if _type(extension) in _IMAGES:
        return {extension: _infer_image(sample)}
    if not needs_sample(extension):
        return {extension: _PLAIN.get(_type(extension), Field((), bytes))}
    spec: dict[str, Field] = {}
    problem = ""
    for i, data in enumerate(sample):
        try:
            for name, value in _arrays(extension, data).items():
                spec[name] = widen(spec.get(name) or describe(value), describe(value))
        except ValueError as error:
            problem = problem or str(error)
        except TypeError as error:
            raise locate(i).error(f"{error}. {_as_bytes(extension)}") from None
    if problem and not spec:
        raise locate(0).error(problem)
    return spec


def _infer_image(sample: Sequence[bytes]) -> Field:
    headers = []
    for data in sample:
        with contextlib.suppress(ValueError):
            headers.append(codec.header(data))
    sizes = {header[:2] for header in headers}
    size = sizes.pop() if len(sizes) == 1 else (None, None)
    # Depth maps and scans would lose their low byte as RGB.
    if headers and all(header[3] == np.uint16 for header in headers):
        return Field((*size, max(header[2] for header in headers)), np.uint16, kind="image")
    return Field((*size, 3), np.uint8, kind="image")


def is_image(extension: str, field: Field) -> bool:
    """Whether the members are encoded pictures."""
    return field.kind in PICTURES[:2] and _type(extension) not in ("npy", "npz")


def resized(field: Field, size: tuple[int, int]) -> Field:
    """An image field at `image_size`."""
    return dataclasses.replace(field, shape=(*size, *field.shape[2:]))


def _as_bytes(extension: str) -> str:
    return f"To have its bytes, pass spec={{{extension!r}: jaxdata.Field((), bytes)}}."


def _arrays(extension: str, data: bytes) -> dict[str, np.ndarray]:
    """An .npy or .npz member's arrays, by field. Any fault is a ValueError."""
    try:
        if _type(extension) == "npy":
            return {extension: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)}
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
            entries = archive.zip.infolist() if archive.zip else []
            if sum(entry.file_size for entry in entries) > MAX_MEMBER_BYTES:
                raise ValueError(f"it inflates past the limit of {MAX_MEMBER_BYTES >> 20:,} MiB")
            return {f"{extension}/{name}": archive[name] for name in archive}
    except Exception as error:  # NumPy and zipfile raise many kinds on damaged files
        raise ValueError(f"NumPy can't read it ({error}). {_as_bytes(extension)}") from None


def _number(data: bytes) -> Any:
    """A number, a JSON list of them, or else a class's name."""
    for parse in (int, json.loads):
        with contextlib.suppress(ValueError, RecursionError):
            return parse(data)
    return data.decode(errors="replace").strip()


def decode(
    members: list[bytes],
    extension: str,
    name: str,
    field: Field,
    size: tuple[int, int] | None,
    decoding: Decoding,
    locate: Locate,
) -> np.ndarray:
    """The column of one field."""
    if is_image(extension, field):
        return codec.decode_column(members, field, size=size, decoding=decoding, locate=locate)
    if field.kind == "bytes" and name == extension and not field.shape:
        return object_array(members)
    arrays = _type(extension) in ("npy", "npz")
    if field.kind != "text" and not arrays:
        steps = (None,) * len(field.shape)
        return columns.column([*map(_number, members)], steps, name, field, locate)
    values: list[Any] = []
    try:
        for data in members:
            values.append(_arrays(extension, data)[name] if arrays else data.decode())
    except UnicodeDecodeError:
        raise locate(len(values)).error(f"it is not UTF-8. {_as_bytes(extension)}") from None
    except KeyError:
        raise locate(len(values)).error(
            "there is no such array. Leave it out of fields=."
        ) from None
    except ValueError as error:
        raise locate(len(values)).error(str(error)) from None
    if not arrays:
        return object_array(values)
    varying = f"jaxdata.Field({(None,) * len(field.shape)}, {field.dtype.name!r})"
    return conform_column(
        values, field, locate, f"If it varies, pass spec={{{name!r}: {varying}}}."
    )
