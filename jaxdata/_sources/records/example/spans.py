"""Lengths and parts of the sequences in records, decoding no frame outside those parts."""

import dataclasses

import numpy as np

from jaxdata._core.errors import Locate
from jaxdata._core.fields import Size, slices_of
from jaxdata._core.rows import take_spans
from jaxdata._core.source import ENCODED
from jaxdata._sources.records.example.decoding import decode
from jaxdata._sources.records.example.layout import Layout
from jaxdata._sources.records.example.proto import Feature, Features


def _frame_counts(layout: Layout, columns: Features) -> np.ndarray | None:
    """For a plain sequence of image files, how many each record has. Else `decode` must tell."""
    if layout.encoding != "image" or len(layout.lengths) != 1 or layout.item.default is not None:
        return None
    _, counts, widths = columns[layout.values_key]
    one_per_step = widths is None or (widths == 1).all()
    as_declared = layout.lengths[0] is None or (counts == layout.lengths[0]).all()
    return counts.clip(0) if one_per_step and as_declared else None


def decode_lengths(layout: Layout, columns: Features, locate: Locate) -> np.ndarray:
    """The length of one field of every record along its first axis."""
    if (counts := _frame_counts(layout, columns)) is not None:
        return counts
    values = decode(layout, columns, decoding=ENCODED, locate=locate)
    return np.fromiter((value.shape[0] for value in values), np.int64)


def decode_spans(
    layout: Layout,
    columns: Features,
    spans: tuple[np.ndarray, np.ndarray, np.ndarray],
    image_size: Size | None,
    locate: Locate,
) -> np.ndarray:
    """The items of one field in some (records, starts, stops), end to end."""
    records, starts, stops = spans
    if (counts := _frame_counts(layout, columns)) is None:
        values = decode(layout, columns, image_size=image_size, locate=locate)
        return slices_of(values, records, starts, stops, layout.field(image_size))
    firsts, owners = (counts.cumsum() - counts)[records], records.repeat(stops - starts)
    files = take_spans(columns[layout.values_key].values, firsts + starts, firsts + stops)
    frame = dataclasses.replace(layout, lengths=(), stepped=False)
    chosen = {frame.values_key: Feature(files, np.ones(len(files), np.int64))}
    return decode(frame, chosen, image_size=image_size, locate=lambda i: locate(owners[i]))
