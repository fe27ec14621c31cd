"""Image files in an Arrow column: bare bytes, or Hugging Face's struct of `bytes` and `path`."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._core.errors import FileAccessError, Location
from jaxdata._core.fields import Field
from jaxdata._core.source import STRICT, Decoding
from jaxdata._images import codec, png
from jaxdata._images.encoded_sequence import EncodedSequence
from jaxdata._sources.arrow.schema import Leaf, default_items, is_file
from jaxdata._sources.arrow.values import Items, items_of, member_of, nest

# A PNG's signature and header.
_PNG_HEADER_BYTES = 26


def contents(items: Items) -> list[bytes | None]:
    """Each image's file, read from its path if the column holds no bytes; None for a null."""
    if not is_file(items.array.type):
        return items.array.to_pylist()
    data = member_of(items.array, "bytes")
    found = data.to_pylist()
    if data.null_count:
        for i, path in enumerate(member_of(items.array, "path").to_pylist()):
            if found[i] is None and path is not None:
                found[i] = _read(path, items, i)
    return found


def _read(path: str, items: Items, item: int) -> bytes:
    if not os.path.isfile(path):
        place = items.place(item)
        raise FileAccessError(
            f"{place}: the image is given only by the path {path!r:.200}, which is no local file. "
            "Restore it, or embed the images, as save_to_disk does.",
            path=place.path,
            record=place.record,
        )
    return Path(path).read_bytes()


def infer(field: Field, sample: list[bytes | None]) -> tuple[Field, list[tuple[int, int]]]:
    """The field with channels and a dtype that hold all of the sample, and the sizes in it."""
    headers = []
    for data in filter(None, sample):
        try:
            headers.append(codec.header(data, exif=True))
        except ValueError:
            continue  # the read that needs this image reports it
    sizes = list(dict.fromkeys(header[:2] for header in headers))
    channels, dtype = field.shape[-1], field.dtype
    if channels is None:
        seen = {header[2] for header in headers} or {3}
        channels = (3 if max(seen) > 2 else 1) + bool(seen & {2, 4})
        dtype = np.result_type(dtype, *(header[3] for header in headers))
    size = sizes[0] if len(sizes) == 1 and len(field.shape) == 3 else (None, None)
    return dataclasses.replace(
        field, shape=(*field.shape[:-3], *size, channels), dtype=dtype
    ), sizes


def _check_guess(files: list[bytes], field: Field, items: Items, name: str) -> None:
    """Let no image lose its colour, depth or alpha to channels that were only inferred."""
    channels: Any = field.shape[-1]
    # PNGs with one header are alike, and small ones take longer to parse than to decode.
    kinds = {
        data[:_PNG_HEADER_BYTES] if data.startswith(png.SIGNATURE) else i: i
        for i, data in reversed(list(enumerate(files)))
    }
    for i in sorted(kinds.values()):
        try:
            _, _, has, dtype = codec.header(files[i])
        except ValueError:
            continue  # decoding reports it
        lost = (has > 2 >= channels) or dtype.itemsize > field.dtype.itemsize
        if lost or (has % 2 == 0 and channels % 2):
            shape = (*field.shape[:-1], max(has, channels) if lost else channels + 1)
            wider = f'{shape}, "{np.result_type(dtype, field.dtype)}", kind="image"'
            fix = f"spec={{{name!r}: jaxdata.Field({wider})}}"
            if lost:
                problem = f"the image has {has} channels of {dtype}, unlike the first ones"
                raise items.fault(i, f"{problem}. Pass {fix}.")
            warnings.warn(
                f"Some images of {name!r} have an alpha channel, which is dropped because the "
                f"first ones have none. To keep it, pass {fix}.",
                stacklevel=2,
            )


def decode(
    array: pa.Array,
    leaf: Leaf,
    locate: Callable[[int], Location],
    advice: str,
    *,
    size: tuple[int, int] | None,
    decoding: Decoding,
    guessed: bool,
) -> np.ndarray:
    """One image field of the rows of a column, upright as `datasets` gives them."""
    field = leaf.field
    assert field is not None
    wanted, item = field.shape[:-3], dataclasses.replace(field, shape=field.shape[-3:])
    items = items_of(array, leaf, wanted, locate)
    files: Any = contents(items)
    if None in files:
        if field.default is None:
            raise items.fault(files.index(None), f"the image is null. {advice}")
        pixels = np.resize(default_items(item), [n or 1 for n in item.shape])
        blank = codec.encode_png(pixels)
        files = [blank if data is None else data for data in files]
    if guessed:
        _check_guess(files, field, items, "/".join((leaf.column, *leaf.members)))
    left_encoded = not decoding.decode_images and size is None
    decoding = STRICT if wanted and not left_encoded else decoding
    images = codec.decode_column(
        files, item, size=size, decoding=decoding, locate=items.place, exif=True
    )
    rows = nest(images, items.levels, wanted, dense=images.dtype != object)
    if left_encoded and wanted:
        return np.fromiter((EncodedSequence(row, field) for row in rows), object, len(rows))
    return rows
