"""What a sample of image files says about their field, for every loader."""

import contextlib
import itertools
import re
from collections.abc import Iterable
from typing import Literal

import numpy as np

from jaxdata._core.errors import DataError, Locate, Location
from jaxdata._core.fields import Field, Size
from jaxdata._images.codec import open_image
from jaxdata._images.pixels import UINT8, without_alpha

#: A loader's rule for the channels and dtype. Saved states hold the result, so each rule stays.
#: "widest": what holds every image (Parquet and Hugging Face).
#: "shared": what all images have, or else RGB and uint8 (TFRecords).
#: "rgb": RGB and uint8, unless all have 16 bits, as depth maps and scans do (tar).
Channels = Literal["widest", "shared", "rgb"]
#: Each height and width in a sample, and the first image that has it.
Sizes = dict[Size, Location]

#: How many files `check_undeclared_mask` needs.
MASK_SAMPLE = 4
#: A picture has more distinct values than this.
MAX_IDS = 64
MASK_NAME = re.compile(
    r"mask|segm|(?<![a-z])seg(?![a-z])|trimap|label|annot|semantic|panoptic", re.I
)


def infer_image(
    sample: Iterable[bytes | None],
    locate: Locate,
    *,
    channels: Channels = "rgb",
    exif: bool = False,
) -> tuple[Field, Sizes]:
    """The field of these files, and their sizes. Its height and width are None unless they agree.

    Args:
        sample: Encoded images. Null and damaged ones are left for the read that needs them.
        locate: Names the place of the i-th.
        channels: The rule for channels and dtype.
        exif: Whether the images will be turned upright.
    """
    sizes: Sizes = {}
    counts, dtypes = set(), set()
    for i, data in enumerate(sample):
        with contextlib.suppress(ValueError):
            file = open_image(data or b"", exif)
            sizes.setdefault(file.size, locate(i))
            counts.add(file.channels)
            dtypes.add(file.dtype)
    count, dtype = 3, UINT8
    if counts and channels == "widest":
        count = (3 if max(counts) > 2 else 1) + bool(counts & {2, 4})
        dtype = np.result_type(*dtypes)
    elif channels == "shared":
        count = counts.pop() if len(counts) == 1 else count
        dtype = dtypes.pop() if len(dtypes) == 1 else dtype
    elif counts and dtype not in dtypes:
        count, dtype = max(counts), np.result_type(*dtypes)
    size = next(iter(sizes)) if len(sizes) == 1 else (None, None)
    return Field((*size, count), dtype, kind="image"), sizes


def sizes_differ(name: str, sizes: Sizes) -> DataError:
    """The error for batching a field whose images differ in size. It names two of them."""
    shown = [f"{place} is {height}x{width}" for (height, width), place in sizes.items()]
    odd = [*sizes.values()][:2][-1] if sizes else Location("")
    return DataError(
        f"The images of {name!r} differ in size, so they can't form a batch: "
        f"{' but '.join(shown[:2])}. Pass image_size=(height, width), or use a transform from "
        "jaxdata.images.",
        path=odd.path,
        record=odd.record,
    )


def is_mask_name(name: str) -> bool:
    """Whether class ids go by such a name. What is "labelled" or "masked" is a picture."""
    return bool(MASK_NAME.search(re.sub("(?i)[a-z]+ed(?![a-z])|attention_mask", "", name)))


def count_levels(array: np.ndarray) -> int:
    """The number of distinct values, from some tens of thousands of them."""
    return len(np.unique(array.ravel()[:: array.size // 20_000 | 1]))


def check_undeclared_mask(
    name: str, sample: Iterable[bytes | None], field: Field, *, resized: bool, fix: str = ""
) -> None:
    """Refuse to read as pictures what seem to be masks, if that would change their ids.

    Masks are told by their name, or by having one channel with few values. Black and white
    alone is also a drawing or a page, and photos of people in masks are in colour.

    Args:
        name: The field's or folder's name. Skip the call if the user has given its `kind`.
        sample: Encoded images, of which the first `MASK_SAMPLE` are looked into.
        field: The field as it would be read, with any leading axes.
        resized: Whether `image_size` was given.
        fix: Advice in place of `spec=`. "{channels}" in it stands for the mask's channels.
    """
    named = is_mask_name(name)
    if not (resized or named or field.shape[-1] == 1):
        return
    planes = []
    for data in itertools.islice(sample, MASK_SAMPLE):
        with contextlib.suppress(ValueError):  # the read that needs this image reports it
            file = open_image(data or b"")
            if file.format == "jpeg" or not (resized or file.has_palette):
                return
            planes.append(without_alpha(file.samples(4, as_stored=file.has_palette)))
    if not planes:
        return
    values = np.concatenate(planes, axis=None)
    levels = count_levels(values)
    few = levels <= min(MAX_IDS, len(values) // 4)
    if planes[0].shape[2] == 3:
        channels, is_mask = 3, named and few
    else:
        # Ids are small, or else few. A picture of few greys, such as 4 bits give, spreads them.
        greys = (0, *range(8, 256)) if levels > 8 else (0, 255)
        channels, is_mask = 1, named or (few and not np.isin(values, greys).all())
    if is_mask and levels > 1:
        mask = f'{(*field.shape[:-3], None, None, channels)}, "{field.dtype}", kind="mask"'
        advice = fix.replace("{channels}", f"{channels}") or (
            f'Pass spec={{{name!r}: jaxdata.Field({mask})}}, or kind="image" there if it is a '
            "picture."
        )
        raise DataError(f"{name!r} seems to be a mask, whose class ids would change. {advice}")
