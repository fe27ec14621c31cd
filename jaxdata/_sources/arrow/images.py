"""Image files in an Arrow column: bare bytes, or Hugging Face's struct of `bytes` and `path`."""

import dataclasses

import numpy as np
import pyarrow as pa

from jaxdata._core.columns import Nesting, null_advice
from jaxdata._core.fields import Size, object_array
from jaxdata._core.source import STRICT, Decoding
from jaxdata._images import codec
from jaxdata._images.encoded_sequence import EncodedSequence
from jaxdata._sources.arrow.schema import ArrowField
from jaxdata._sources.arrow.values import leaf_items, read_files
from jaxdata._sources.defaults import default_row


def decode(
    array: pa.Array,
    found: ArrowField,
    rows: Nesting,
    size: Size | None,
    decoding: Decoding,
) -> np.ndarray:
    """One image field of the rows of a column, upright as `datasets` gives them."""
    field = found.field
    image = dataclasses.replace(field, shape=field.shape[-3:])
    items, nesting = leaf_items(array, found, rows, field.shape)
    files = read_files(items, nesting)
    if None in files:
        if field.default is None:
            raise nesting.error(
                files.index(None), f"the image is null. {null_advice(found.name, field)}"
            )
        blank = codec.encode_png(default_row(image).copy())
        files = [blank if data is None else data for data in files]
    left_encoded = not decoding.decode_images and size is None
    images = codec.decode_column(
        files,
        image,
        size=size,
        decoding=STRICT if found.lengths and not left_encoded else decoding,
        locate=nesting.place,
        exif=True,
        inferred=found.name if found.is_inferred else "",
    )
    column = nesting.nest(images, field.shape, dense=images.dtype != object)
    if left_encoded and found.lengths:
        return object_array([EncodedSequence(row, field) for row in column])
    return column
