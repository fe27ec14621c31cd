"""Images with the objects that a JSON file in COCO's format lists."""

import codecs
import zlib
from typing import Any

import msgspec
import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import Location, StrPath, needs_extra
from jaxdata._core.fields import Field, Size, collate
from jaxdata._core.fingerprint import digest
from jaxdata._core.source import Decoding
from jaxdata._images.pixels import resize
from jaxdata._io import files, plain
from jaxdata._io.access import check_declared, parsing, versions_of
from jaxdata._io.plain_copy import plain_file
from jaxdata._sources.image_folder.folder import Folder, Labelled
from jaxdata._sources.image_folder.from_images import FORMAT, ImageSource
from jaxdata._sources.options import ReadOptions

# Rounding, and counting from 1, make real boxes overshoot by up to a pixel.
_OVERSHOOT = 1.01


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float = False
    #: Most of the file's bytes, so it is parsed only when the mask is read.
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    height: int
    width: int


class _Category(msgspec.Struct):
    id: int
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


class _CocoSource(ImageSource):
    def __init__(self, path: str, folder: Folder, options: ReadOptions, masks: bool) -> None:
        (version,), self._place = versions_of([path]), Location.of(path)
        with parsing(self._place):
            text = plain_file(version, plain.compression, "utf-8").read()
            file = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=_File, strict=False)
        classes = dict(sorted((each.id, each.name) for each in file.categories))
        self._images, self._labels = file.images, {key: i for i, key in enumerate(classes)}
        self._objects = self._by_image(file.annotations, masks)
        rows = [folder.find_one(each.file_name, lambda _: self._place, 0) for each in file.images]
        found = Labelled([folder.names[row] for row in rows])
        super().__init__(folder, found, options, Field((None, None, 3), "uint8", kind="image"))
        self.spec |= {
            "boxes": Field((None, 4), "float32", kind="box"),
            "labels": Field((None,), "int64", names=[*classes.values()]),
            "crowd": Field((None,), bool),
            "id": Field((), np.array([*self._objects]).dtype),
        }
        if masks:
            size = options.image_size or (None, None)
            self.spec["masks"] = Field((None, *size, 1), "uint8", kind="mask")
        self.file_versions = [*self.file_versions, version]
        self.fingerprint = digest(self.fingerprint, zlib.crc32(text))

    def _by_image(self, annotations: list[_Annotation], masks: bool) -> dict[Any, list]:
        images = {image.id: image for image in self._images}
        if not images or len(images) < len(self._images):
            raise self._place.error("it must list some images, each with an id of its own.")
        if 0 < max((max(each.bbox) for each in annotations), default=0) < 1:
            raise self._place.error("its boxes run from 0 to 1. Multiply them into pixels.")
        objects: dict[Any, list] = {key: [] for key in images}
        for i, each in enumerate(annotations):
            image, (x, y, width, height) = images.get(each.image_id), each.bbox
            if not image or each.category_id not in self._labels:
                raise self._place.error(
                    f"annotations[{i}] has the image_id {each.image_id!r} and the category_id "
                    f"{each.category_id}, which the file must both list. Add what is missing, or "
                    "remove the annotation."
                )
            overshoot = max(-x, -y, x + width - image.width, y + height - image.height)
            if overshoot > _OVERSHOOT or min(width, height) < 0:
                raise self._place.error(
                    f"annotations[{i}] has the box {each.bbox}, outside {image.file_name}, which "
                    f"is {image.width} wide and {image.height} high. Give x, y, width and height."
                )
            if not masks:  # it would keep the whole file in memory
                each.segmentation = msgspec.Raw()
            objects[image.id].append(each)
        return objects

    def decode(self, rows: np.ndarray, name: str, decoding: Decoding) -> np.ndarray:
        if name != "image":
            return collate([self._value(self._images[row], name) for row in rows], self.spec[name])
        for row in rows:
            self.check_size(row, (self._images[row].height, self._images[row].width), self._place)
        return super().decode(rows, name, decoding)

    def _value(self, image: _Image, name: str) -> Any:
        objects, size = self._objects[image.id], (image.height, image.width)
        if name == "id":
            return image.id
        if name == "labels":
            return np.array([self._labels[each.category_id] for each in objects], np.int64)
        if name == "crowd":
            return np.array([each.iscrowd for each in objects], bool)
        if name == "boxes":
            pairs = np.reshape([each.bbox for each in objects], (-1, 2, 2))
            return np.float32(pairs.cumsum(1)[..., ::-1] / size).reshape(-1, 4).clip(0, 1)
        place = self._place.within(f"the masks of {image.file_name}")
        check_declared(place, len(objects) * image.height * image.width)
        with parsing(place):
            masks = np.empty((len(objects), *(self._size or size), 1), np.uint8)
            for mask, each in zip(masks, objects, strict=True):
                mask[:] = resize(_draw(each.segmentation, size), mask.shape[:2], nearest=True)
        return masks


def _draw(segmentation: msgspec.Raw, size: Size) -> np.ndarray:
    """A mask, after the checks that pycocotools' C code leaves out."""
    with needs_extra("coco"):
        from pycocotools import mask
    given = msgspec.json.decode(segmentation)
    if isinstance(given, list):
        polygons = [points for points in given if len(points) > 4]
        if not polygons or np.abs(np.concatenate(polygons)).max() > 4 * max(size):
            raise ValueError("an object has no polygon, or one far outside; pass masks=False")
        given = mask.merge(mask.frPyObjects(polygons, *size))
    elif given["size"] != [*size]:
        raise ValueError(f"an RLE has the size {given['size']}, not {size}")
    listed = isinstance(runs := given["counts"], list)
    pixels = mask.decode(mask.frPyObjects(given, *size) if listed else given)
    # Runs that end early leave the rest of the pixels uninitialised. Merging packed runs with
    # themselves spells them as `encode` does.
    if sum(runs) != pixels.size if listed else mask.encode(pixels) != mask.merge([given, given]):
        raise ValueError("the runs of an RLE don't add up to its size")
    return pixels[..., None]


def from_coco(
    json: StrPath,
    images: StrPath,
    *,
    masks: bool = False,
    **read: Any,
) -> Dataset:
    """The images that a COCO file lists, in its order, with their objects.

    The fields are `image`, `file`, `id`, and for each object `boxes` (ymin, xmin, ymax, xmax from 0
    to 1), `labels` and `crowd`. Labels count from 0, in the order of the categories' ids. A box may
    overshoot its picture by a pixel, and is clipped.

    Args:
        json: The annotations, such as instances_train2017.json.
        images: The folder of the pictures.
        masks: Whether to give `masks` too, of shape (objects, height, width, 1). It needs the extra
            `jaxdata[coco]`.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`.

    Raises:
        DataError: On loading, an annotation's image or category is not listed, or its box lies
            outside the picture. On reading, a picture has another size than the file says, or a
            mask can't be drawn.

    Example:
        >>> import json, PIL.Image
        >>> PIL.Image.new("RGB", (40, 20)).save("a.jpg")
        >>> with open("instances.json", "w") as file:
        ...     json.dump({
        ...         "images": [{"id": 7, "file_name": "a.jpg", "height": 20, "width": 40}],
        ...         "categories": [{"id": 1, "name": "cat"}],
        ...         "annotations": [{"image_id": 7, "category_id": 1, "bbox": [10, 0, 30, 10]}],
        ...     }, file)
        >>> jd.from_coco("instances.json", ".")[0]["boxes"].tolist()
        [[0.0, 0.25, 0.5, 1.0]]
    """
    options, folder = ReadOptions.of(read), Folder(images, FORMAT.suffixes, "image")
    return _CocoSource(files.normalize(json), folder, options, masks).dataset(options)
