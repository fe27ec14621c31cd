"""The warning for a feature that seems to be a mask, but is read as a picture."""

import warnings
from collections.abc import Mapping

import numpy as np

from jaxdata._core.errors import DataError
from jaxdata._images import masks
from jaxdata._sources.records.example import proto
from jaxdata._sources.records.example.layout import Layout
from jaxdata._sources.records.shards import Shards


def warn_of_masks(shards: Shards, layouts: Mapping[str, Layout], resized: bool, fix: str) -> None:
    """Look at these fields in the first records. `fix` is formatted with `name` and the Field."""
    for name, layout in layouts.items():
        if layout.encoding != "image" or layout.holds_ids or layout.item.dtype.kind == "f":
            continue
        if not (resized or masks.is_mask_name(name)):
            continue
        try:
            records = shards.read(np.arange(min(len(shards), masks.SAMPLE_FILES)))
            files = proto.parse(records, [layout.values_key])[0][layout.values_key].values
        except (DataError, proto.RecordError):
            return  # the read that needs these records reports it
        sample, item = files[: masks.SAMPLE_FILES].tolist(), layout.item
        if harm := masks.mask_harm(name, sample, resized, item.shape[-1]):
            shape = (*layout.lengths, None, None, masks.id_channels(sample))
            field = f'jaxdata.Field({shape}, "{item.dtype}", kind="mask")'
            advice = fix.format(name=name, field=field)
            warnings.warn(f"{name!r} seems to be a mask, and {harm}. {advice}", stacklevel=3)
