"""Folders of image files, and of their masks."""

import dataclasses
import posixpath
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import Location, listing, one_of
from jaxdata._core.fields import Field
from jaxdata._core.fingerprint import digest, evenly_spaced
from jaxdata._core.source import Decoding
from jaxdata._images import codec
from jaxdata._images.infer import (
    MASK_SAMPLE,
    Sizes,
    check_undeclared_mask,
    infer_image,
    sizes_differ,
)
from jaxdata._io.paths import Format, Paths
from jaxdata._sources.image_folder.folder import Folder, Labelled, composed
from jaxdata._sources.image_folder.labels import Columns, Labels, find_labels
from jaxdata._sources.image_folder.source import FolderSource
from jaxdata._sources.options import ReadOptions

_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .tif .tiff .avif .ppm .pgm .pbm .pnm"
FORMAT = Format(tuple(_SUFFIXES.split()))
_UNREAD = (
    "hei[cf]|jxl|jp2|j2k|dcm|exr|hdr|psd|tga|pcx|ico|pam|pfm|dng|cr[23]|nef|arw|raf"
    "|(jpe?g|png)[^./]+"
)
_DECLARE_MASK = 'Pass kind="mask", channels={channels}; or kind="image" if they are pictures.'


class ImageSource(FolderSource):
    """Image files. `image` is their field, apart from its height and width."""

    def __init__(self, folder: Folder, found: Labelled, options: ReadOptions, image: Field) -> None:
        super().__init__(folder, found, options)
        self._size = options.image_size
        size: Any = self._size
        self._sizes: Sizes = {}
        if size is None:  # the size is declared if a sample agrees on it
            rows = evenly_spaced(len(self), 4 if self.remote else 32)
            sample = map(self.read_file, rows)
            seen, self._sizes = infer_image(sample, self.locator(rows), exif=True)
            size = seen.shape[:2]
        self.spec = {"image": dataclasses.replace(image, shape=(*size, image.shape[2]))} | self.spec

    def check_batchable(self, fields: Sequence[str]) -> None:
        if len(self._sizes) > 1 and "image" in fields:
            raise sizes_differ("image", self._sizes)

    def decode(self, rows: np.ndarray, name: str, decoding: Decoding) -> np.ndarray:
        return codec.decode_column(
            [*map(self.read_file, rows)],
            self.spec["image"],
            size=self._size,
            decoding=decoding,
            locate=self.locator(rows),
            exif=True,
        )

    def stored_size(self, row: int) -> tuple[int, ...]:
        """The upright height and width of a file, from its header."""
        data, field = self.read_file(row), self.spec["image"]
        return codec.Encoded(data, field, True, lambda: self.locate(row), "").shape[:2]

    def check_size(self, row: int, size: tuple[int, ...], whose: Location) -> None:
        """Refuse a file that has not the height and width which another gives it."""
        if (own := self.stored_size(row)) != size:
            raise self.locate(row).error(
                f"its height and width are {own} when upright, but {size} in {whose}. "
                "Save it at that size."
            )


class MaskedSource(ImageSource):
    """Images beside the files of the same names among `masks`."""

    def __init__(self, masks: Folder, folder: Folder, found: Labelled, *args: Any) -> None:
        super().__init__(folder, found, *args)
        paired = Labelled(_pair(folder, found.names, masks))
        options = ReadOptions(["image"], self._size)
        self._masks = ImageSource(masks, paired, options, self.spec["image"])
        dtype = infer_image([self._masks.read_file(0)], self._masks.locate)[0].dtype
        mask = Field((*self.spec["image"].shape[:2], 1), dtype, kind="mask")
        self.spec["mask"] = self._masks.spec["image"] = mask
        self.file_versions = [*self.file_versions, *self._masks.file_versions]
        self.fingerprint = digest(self.fingerprint, self._masks.fingerprint)

    def decode(self, rows: np.ndarray, name: str, decoding: Decoding) -> np.ndarray:
        if name == "image":
            return super().decode(rows, name, decoding)
        for row in rows:
            self._masks.check_size(row, self.stored_size(row), self.locate(row))
        return self._masks.decode(rows, name, decoding)


def _pair(folder: Folder, names: list[str], masks: Folder) -> list[str]:
    """The mask of each image: at the same path, or else at the top, with any ending."""

    def stem(name: str) -> str:
        return re.sub(r"([_-]mask)?\.\w+$", "", composed(name))

    free: dict[str, list[str]] = {}
    for name in masks.names:
        free.setdefault(stem(name), []).append(name)
    paired = []
    for name in names:
        found = free.pop(stem(name), None) or free.pop(posixpath.basename(stem(name)), [])
        if len(found) != 1:
            raise folder.place(name).error(
                f"it needs one mask of its own name in {masks.root}, but has {listing(found)}. "
                "Add or remove a mask, or pass a list of the images that have one."
            )
        paired += found
    return paired


def from_images(
    folder: Paths,
    *,
    masks: Paths | None = None,
    labels: Labels = None,
    classes: Sequence[str] | None = None,
    columns: Columns = None,
    unlabelled: Literal["error", "drop"] = "error",
    label_type: Literal["class", "multi", "number"] = "class",
    channels: int = 3,
    dtype: Any = "uint8",
    kind: Literal["image", "mask"] | None = None,
    skip_unreadable: bool = False,
    **read: Any,
) -> Dataset:
    """The images under a folder, in order of path, as the fields `image`, `label` and `file`.

    Images are turned upright by their EXIF orientation. If the folder has a metadata.csv or
    metadata.jsonl, its other columns are fields too.

    Args:
        folder: Searched at every depth. Hidden files and system clutter are passed over. A
            file, a glob or a list is taken as chosen from the folder that its files share.
        masks: A folder or glob of class ids, which gives the field `mask`. Each has the name and
            the size of its image, any ending, and perhaps "_mask" before it. Palette PNGs give
            their indices.
        labels: A CSV or .jsonl file of file names and labels, a mapping of the same, or False for
            none. By default the folder's labels.csv, else a metadata.csv or metadata.jsonl
            with a label column, else its subfolders' names, else none. File names may lack their
            extension.
        classes: Class names in order of id. By default they are sorted: by value if all are
            whole numbers, else by code point. In a CSV file or a mapping, whole numbers from 0
            are the ids themselves.
        columns: The CSV file's (file name, label) columns, where they can't be told. The label
            may be a list of columns.
        unlabelled: "drop" leaves out the images to which the table or mapping gives no label.
        label_type: "class" is a class id, also from one-hot columns; "multi" a multi-hot vector,
            from lists of tags or columns of 0 and 1; "number" a float.
        channels: 3 for RGB, 1 for grey or 4 for RGBA, whatever each file holds.
        dtype: uint8, or uint16 to keep 16-bit files whole. Others, such as int32 and float32 for
            such TIFFs, give the values as they are stored.
        kind: "mask", with `channels=1`, for files of class ids, which are then never scaled or
            blended. By default they are images, but files that seem to be masks raise where
            their ids would change.
        skip_unreadable: Leave out pictures whose names end otherwise than those that are read,
            such as .heic. By default they raise.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`.

    Files:
        A file is an image if its name ends, in either case, in .jpg, .jpeg, .jpe, .jfif, .png,
        .bmp, .gif, .webp, .tif, .tiff, .avif, .ppm, .pgm, .pbm or .pnm. Its format is then told by
        content. A folder whose images lie in two or more of train, test, val and the like raises,
        unless `labels` lists the images or `classes` says that these are classes.

        Loading reads the headers of up to 32 images. If they have one size, that is the field's
        shape. Reading a file that has changed or gone since raises; in an object store, that check
        is a second request. A cache that is already built keeps giving the pixels it holds.

    Label tables:
        - The table is looked for in the working directory and then in the folder. It is read as by
          `from_csv`, in UTF-8 unless it has a byte-order mark; lines of `file label` work too. Its
          first row is a header unless it names an image.
        - The file column is the one whose values name images. The label column is the other one or,
          among several, the one named label, class, category or target, or else labels, classes or
          tags. If all the others hold 0 and 1, each is a class.
        - A row with no image, an image with no row, an empty label, two labels for one image and a
          name that fits two images each raise.
        - For "multi", tags are separated by bars, semicolons, commas or else spaces, in one or more
          rows per image. A mapping or JSON may hold lists of tags or multi-hot vectors. The result
          is float32. "number" gives a float64, or one for each column or item.
        - Where class folders and a metadata file group the images alike, the folders name the
          classes. Where they differ the table wins.
        - A metadata file's other columns are typed as by `from_csv` and `from_jsonl`. A file that
          it doesn't list has NaN or an empty value. A table that can't be typed, or has two rows
          for a file, raises if it has a column `file_name`, and otherwise gives no fields.

    Classes:
        - An image's class folder is the first in its path. An empty folder is a class too. A single
          one raises if it has folders inside or a table beside it, as those likely hold the
          classes.
        - "Zebra" comes before "ant", as in Keras; "2" comes before "10", unlike in Keras.
        - Names that differ only in case, accents or spacing, or that look like lists of tags, raise
          until `classes` confirms them. Among whole numbers, so does a fraction, "1,000", or a
          stray word, which would renumber the classes.

    Masks:
        A mask that is missing raises on loading, and one of another size when it is read. With one
        channel, ids come out as the file stores them: a palette's indices, even a grey one's; 0 and
        1 from one bit; the same numbers from 8, 16 or 32 bits, in any integer dtype that holds
        them; and the grey level of RGB. Colours need three channels.

        Loading raises if four sampled files seem to be undeclared masks, and a resize or a palette
        would change their ids. They are told by their name, or by one channel of few values other
        than black and white. `kind="image"` says that they are pictures.

    Depth:
        uint16 keeps 16-bit PNG, TIFF, PGM and PPM files whole, and scales 8-bit files as TensorFlow
        does: by 257, or 256 for JPEG. uint8 keeps the high byte, which turns 12-bit sensor data
        nearly black, so an image raises if over nine tenths of its non-zero values are below 4,096.
        Signed, 32-bit and floating-point TIFFs need a `dtype` that holds their values.

    `help(jaxdata.images)` says how pixels are decoded, and the limits on their number. A file may
    have 2 GiB.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> for name in ["cat", "dog"]:
        ...     Path("pets", name).mkdir(parents=True)
        ...     Image.new("RGB", (80, 60), "orange").save(f"pets/{name}/1.jpg")
        >>> pets = jd.from_images("pets", image_size=32)
        >>> pets.spec["label"].names, pets[0]["image"].shape
        (('cat', 'dog'), (32, 32, 3))
    """
    options = ReadOptions.of(read)
    one_of("channels", channels, (1, 3, 4))
    one_of("kind", kind, (None, "image", "mask"))
    images = Folder(folder, FORMAT.suffixes, "image", "" if skip_unreadable else _UNREAD)
    found = find_labels(images, labels, classes, columns, unlabelled, label_type)
    field = Field((None, None, channels), dtype, kind=kind or "image")
    if masks is None:
        source = ImageSource(images, found, options, field)
    else:
        source = MaskedSource(Folder(masks, FORMAT.suffixes, "mask"), images, found, options, field)
    if not (kind or masks) and "image" in (options.fields or source.spec):
        sample = map(source.read_file, evenly_spaced(len(source), MASK_SAMPLE))
        resized = bool(options.image_size)
        check_undeclared_mask(source.title, sample, field, resized=resized, fix=_DECLARE_MASK)
    return source.dataset(options)
