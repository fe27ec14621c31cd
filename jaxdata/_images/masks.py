"""Noticing images of class ids that are about to be read as pictures."""

import contextlib
import re
from collections.abc import Iterable

import numpy as np

from jaxdata._images.file import ImageFile

_MASK_NAME = re.compile(
    r"mask|segm|(?<![a-z])seg(?![a-z])|trimap|label|annot|semantic|panoptic", re.I
)
#: How many files are looked into.
SAMPLE_FILES = 4
_MAX_IDS = 64
_SAMPLED_ROWS = 64


def mask_harm(
    name: str, sample: Iterable[bytes], resized: bool, channels: int | None
) -> str | None:
    """How reading these files as pictures changes their ids, if they seem to be masks."""
    files, planes = _opened(sample), []
    if not files or any(file.format == "jpeg" for file in files):
        return None
    # Photos of people in masks are named so too, but are in colour.
    named = is_mask_name(name) and all(file.mask_channels() < 3 for file in files)
    palette = any(file.has_palette for file in files)
    if not (resized or (palette and (named or channels == 1))):
        return None
    for file in files:
        with contextlib.suppress(ValueError):
            pixels = file.decode(None, file.dtype, ids=True)
            rows = pixels[:: 1 + len(pixels) // _SAMPLED_ROWS, :, :3].astype(np.int64)
            planes.append((rows @ (1 << 16 * np.arange(rows.shape[2]))).ravel())
    if not any(np.ptp(plane) for plane in planes) and not palette:
        return None
    values = np.concatenate([np.zeros(0, np.int64), *planes])
    few = len(np.unique(values)) <= min(_MAX_IDS, len(values) // 4)
    flat = 20 * np.count_nonzero(np.diff(values)) < len(values)
    if not (named or few or flat):
        return None
    if palette:
        return "a palette's colours take the place of its class ids"
    return "image_size blends its class ids into new ones"


def id_channels(sample: Iterable[bytes]) -> int:
    """The channels to declare for these masks: 3 if they are coded by colour, else 1."""
    return 3 if any(file.mask_channels() > 2 for file in _opened(sample)) else 1


def _opened(sample: Iterable[bytes]) -> list[ImageFile]:
    files = []
    for data in sample:
        with contextlib.suppress(ValueError):  # the read that needs this image reports it
            files.append(ImageFile(data))
    return files


def is_mask_name(name: str) -> bool:
    """Whether a field or folder is named as masks usually are."""
    return bool(_MASK_NAME.search(name))
