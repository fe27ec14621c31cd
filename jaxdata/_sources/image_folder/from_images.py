"""Folders of image files."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, FileAccessError, Location, RemoteError, listing, log
from jaxdata._core.fields import Batch, Field, as_dtype, check_fields, object_array
from jaxdata._core.fingerprint import array_digest, digest, evenly_spaced
from jaxdata._core.rows import Rows
from jaxdata._core.source import STRICT, Decoding, FileVersion, Source
from jaxdata._images import codec, masks
from jaxdata._images.file import ImageFile
from jaxdata._io import files
from jaxdata._sources.image_folder.labels import SUFFIXES, Labelled, composed, from_subfolders
from jaxdata._sources.options import ReadOptions

MAX_FILE_BYTES = 2 << 30
_LABELS_FILE, _METADATA_FILE = "labels.csv", "metadata.csv"
_SIZE_SAMPLE = 32
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir"}
_CLUTTER |= {"__pycache__", "$recycle.bin", "system volume information", "lost+found"}
_NOTES = (".csv", ".tsv", ".txt", ".md", ".json", ".xml", ".xmp", ".yaml", "readme", "license")

_Labels = str | os.PathLike[str] | Mapping[Any, Any] | Literal[False] | None


def from_images(
    folder: str | os.PathLike[str],
    *,
    labels: _Labels = None,
    classes: Sequence[str] | None = None,
    columns: tuple[str | int, str | int | Sequence[str | int]] | None = None,
    unlabelled: Literal["error", "drop"] = "error",
    label_type: Literal["class", "multi", "number"] = "class",
    channels: int = 3,
    dtype: Any = "uint8",
    kind: Literal["image", "mask"] | None = None,
    **read: Any,
) -> Dataset:
    """The images under a folder, in order of path, as the fields `image`, `label` and `file`.

    Images are turned upright by their EXIF orientation.

    Args:
        folder: Searched at every depth. Hidden files and system clutter are passed over.
        labels: A CSV file of file names and labels, a mapping of the same, or False for no
            labels. By default the folder's labels.csv, else a metadata.csv with a label column,
            else its subfolders' names, else none. File names may lack their extension.
        classes: Class names in order of id. By default they are sorted: by value if all are
            whole numbers, else by code point. In a CSV file or a mapping, whole numbers from 0
            are the ids themselves.
        columns: The CSV file's (file name, label) columns, where they can't be told. The label
            may be a list of columns.
        unlabelled: "drop" leaves out the images to which the table or mapping gives no label.
        label_type: "class" is a class id, also from one-hot columns; "multi" a multi-hot vector,
            from lists of tags or columns of 0 and 1; "number" a float.
        channels: 3 for RGB, 1 for grey or 4 for RGBA, whatever each file holds.
        dtype: uint8, or uint16 to keep 16-bit files whole.
        kind: "mask", with `channels=1`, for files of class ids, which are then never scaled or
            blended. By default they are images, with a warning if they seem to be masks.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`.
    """
    options = ReadOptions.of(read)
    order = _check_arguments(labels, classes, columns, channels)
    _check_label_options(unlabelled, label_type, order)
    image = _image_field(channels, dtype, kind)
    root = files.normalize(folder)
    names, subfolders, table = _find_images(root)
    listed = _find_table(root, labels) if isinstance(labels, str | os.PathLike) else labels
    request = (order, columns, label_type, unlabelled == "drop")
    found = _find_labels(root, names, subfolders, table if labels is None else listed, request)
    names = names if found is None else found.names

    spec = {"image": image}
    stored = {"file": object_array(names)}
    if found is not None:
        stored["label"], spec["label"] = found.labels, found.field
    elif order is not None:
        raise ValueError(f"classes= was given, but the images in {root} have no labels.")
    spec["file"] = Field((), str)
    source = ImageSource(root, spec, stored, options.image_size)
    if "image" in check_fields(options.fields or spec, spec):
        source.look_at_sample(notice_masks=kind is None)
    decoding = array_digest(stored["label"]) if "label" in stored else None
    return options.dataset(source, os.path.basename(root.rstrip("/")), decoding)


def _check_arguments(labels: Any, classes: Any, columns: Any, channels: Any) -> list[str] | None:
    if not (labels is None or labels is False or isinstance(labels, str | os.PathLike | Mapping)):
        raise TypeError(
            "labels must be a CSV file's path, a mapping of file name to class, or False; "
            f"got {labels!r:.80}. To give the order of the classes, use classes=."
        )
    if isinstance(channels, bool) or channels not in (1, 3, 4):
        raise ValueError(f"channels must be 1, 3 or 4, got {channels!r}.")
    if columns is not None and (isinstance(columns, str) or len(columns) != 2):
        raise ValueError(f"columns must be a (file name, label) pair, got {columns!r}.")
    if classes is None:
        return None
    if isinstance(classes, str | set | frozenset | Mapping) or not hasattr(classes, "__iter__"):
        raise TypeError(f"classes must be a list of names in order of id, got {classes!r:.80}.")
    order = [composed(str(name)) for name in classes]
    if not order or len(set(order)) != len(order):
        raise ValueError(f"classes must name each class once, got {listing(order)}.")
    return order


def _check_label_options(unlabelled: Any, label_type: Any, classes: Any) -> None:
    if unlabelled not in ("error", "drop"):
        raise ValueError(f"unlabelled must be 'error' or 'drop', got {unlabelled!r}.")
    if label_type not in ("class", "multi", "number"):
        raise ValueError(f"label_type must be 'class', 'multi' or 'number', got {label_type!r}.")
    if label_type == "number" and classes is not None:
        raise ValueError("A label of type 'number' has no classes. Pass classes=None.")


def _find_labels(
    root: str, names: list[str], subfolders: list[str], labels: Any, arguments: tuple[Any, ...]
) -> Labelled | None:
    """From a table's path or a mapping; for None, from metadata.csv or else the subfolders."""
    classes, columns, label_type, _ = arguments
    metadata = files.join(root, _METADATA_FILE)
    has_metadata = labels is None and files.exists(metadata)
    if columns is not None and not (isinstance(labels, str) or has_metadata):
        raise ValueError("columns= describes a CSV file, but none is in use. Pass labels=path.")
    if labels is False:
        return None
    if labels is not None or has_metadata:
        # Imported here, as they bring in Arrow.
        from jaxdata._sources.image_folder import label_table
        from jaxdata._sources.image_folder.index import ImageIndex
        from jaxdata._sources.image_folder.label_values import Request

        index, request = ImageIndex(root, names), Request(*arguments)
        if isinstance(labels, Mapping):
            return label_table.from_mapping(index, labels, request)
        if labels is not None:
            return label_table.from_table(index, labels, request)
        if found := label_table.from_metadata(index, metadata, request):
            return found
    if label_type != "class":
        raise ValueError(f"label_type={label_type!r} needs a table or a mapping. Pass labels=path.")
    return from_subfolders(root, names, subfolders, classes)


def _image_field(channels: int, dtype: Any, kind: str | None) -> Field:
    if as_dtype(dtype) not in (np.uint8, np.uint16):
        raise ValueError(f'dtype must be "uint8" or "uint16", got {dtype!r}.')
    if kind not in (None, "image", "mask"):
        raise ValueError(f'kind must be "image" or "mask", got {kind!r}.')
    return Field((None, None, channels), dtype, kind=kind or "image")


def _find_table(root: str, labels: str | os.PathLike[str]) -> str:
    for path in (files.normalize(labels), files.join(root, os.fspath(labels))):
        if files.exists(path) and not files.is_dir(path):
            return path
    raise FileNotFoundError(f"There is no labels file {os.fspath(labels)!r}, here or in {root}.")


def _find_images(root: str) -> tuple[list[str], list[str], str | None]:
    """Sorted paths of the images within `root`, its own subfolders, and its labels file."""
    if not files.is_dir(root):
        if files.exists(root):
            raise ValueError(f"{root} is a file; from_images needs the folder of the images.")
        raise FileNotFoundError(f"There is no folder {root}.")
    names, subfolders, others, table = [], [], [], None
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        prefix, above = pending.pop()
        here = files.join(root, prefix[:-1]) if prefix else root
        real = here if files.is_remote(here) else os.path.realpath(here)
        if real in above:
            raise DataError(f"{here} links back to a folder above it. Remove the link.", path=here)
        for name in files.list_dir(here):
            lower = name.lower()
            if name.startswith(".") or lower in _CLUTTER:
                continue
            if lower.endswith(SUFFIXES):
                names.append(prefix + name)
            elif not prefix and lower == _LABELS_FILE:
                table = files.join(root, name)
            elif files.is_dir(files.join(here, name)):
                pending.append((f"{prefix}{name}/", (*above, real)))
                subfolders += [] if prefix else [name]
            elif not lower.endswith(_NOTES):
                others.append(prefix + name)
    if not names:
        hint = f" It holds {listing(sorted(others), 3)}." if others else ""
        raise DataError(
            f"{root} has no images: no file ends in {', '.join(SUFFIXES)}.{hint}", path=root
        )
    if others:
        log.warning("%s: not images by name, so left out: %s", root, listing(sorted(others), 5))
    return sorted(names, key=composed), subfolders, table


class _Contents(Sequence[bytes]):
    """Files read as they are asked for, so that a batch of large ones never piles up."""

    def __init__(self, file_versions: list[FileVersion]) -> None:
        self._file_versions = file_versions

    def __len__(self) -> int:
        return len(self._file_versions)

    def __getitem__(self, i: Any) -> Any:
        version = self._file_versions[i]
        path, size = version[:2]
        if size > MAX_FILE_BYTES:
            raise Location(path, path).error(
                f"{size:,} bytes is over the limit of 2 GiB. Remove it."
            )
        try:
            # The version is taken after the read, so that no change can come between them.
            if files.is_remote(path) or not size:
                data = files.read_bytes(path) if size else b""  # opening a pipe would block
                now = files.file_version(path)[1:3]
            else:
                with open(path, "rb", buffering=0) as file:
                    data, status = file.read(), os.fstat(file.fileno())
                now = status.st_size, status.st_mtime_ns
        except RemoteError:
            raise
        except OSError as error:
            reason = error.strerror or type(error).__name__
            problem = f"{path}: {reason}. Restore it, or load the folder again."
            raise FileAccessError(problem, path=path) from None
        if now != version[1:3]:
            problem = f"{path} has changed since it was opened; load the folder again."
            raise FileAccessError(problem, path=path)
        return data


class ImageSource(Source):
    """One row per file. Only the `image` field opens it."""

    cacheable = True
    _odd_path: str | None = None

    def __init__(
        self, root: str, spec: dict[str, Field], stored: Batch, size: tuple[int, int] | None
    ) -> None:
        self.spec = self._spec = spec
        self.remote = files.is_remote(root)
        self._stored, self._size, self._mixed = stored, size, ""
        self._title, self._losses = os.path.basename(root.rstrip("/")), set[str]()
        try:
            self.file_versions = files.file_versions(
                [files.join(root, name) for name in stored["file"]]
            )
        except FileNotFoundError as error:
            problem = f"{error}: a broken link, or a file just removed. Fix it."
            raise FileAccessError(problem, path=error.filename) from None
        if size is not None:
            self._declare(size)

    def __len__(self) -> int:
        return len(self.file_versions)

    def _declare(self, size: tuple[int, int]) -> None:
        field = self.spec["image"]
        self._spec["image"] = dataclasses.replace(field, shape=(*size, field.shape[2]))

    def look_at_sample(self, notice_masks: bool) -> None:
        """Infer the size, and warn now of what decoding will lose, since a cache may hide it."""
        if self._size is None:
            self._infer_size()
        field, sample = self.spec["image"], []
        for row in evenly_spaced(len(self), masks.SAMPLE_FILES):
            if self.file_versions[row].path.lower().endswith((".jpg", ".jpeg")):
                continue
            with contextlib.suppress(ValueError, DataError):  # the read that needs it reports it
                file = ImageFile(_Contents([self.file_versions[row]])[0])
                sample.append(file.data)
                if file.dtype.itemsize > field.dtype.itemsize:
                    file.decode(field.shape[2], field.dtype, ids=field.kind == "mask")
                for loss in file.losses:
                    self._warn(self.locate(row), loss)
        resized = self._size is not None
        if notice_masks and (harm := masks.mask_harm(self._title, sample, resized, field.shape[2])):
            warnings.warn(
                f'{self._title} seems to hold masks, and {harm}. Pass kind="mask", channels='
                f'{masks.id_channels(sample)}; or kind="image" if they are pictures.',
                stacklevel=3,
            )

    def _warn(self, place: Location, loss: str) -> None:
        if loss not in self._losses:
            warnings.warn(f"{place}: {loss}", stacklevel=2)
            self._losses.add(loss)

    def _infer_size(self) -> None:
        """Declare the images' size if a sample agrees on it."""
        sizes: dict[tuple[int, int], str] = {}
        for row in evenly_spaced(len(self), 4 if self.remote else _SIZE_SAMPLE):
            try:
                data = _Contents([self.file_versions[row]])[0]
                sizes.setdefault(codec.header(data, exif=True)[:2], str(self.locate(row)))
            except (ValueError, DataError):
                continue  # the read that needs this image reports it
            if len(sizes) > 1:
                self._mixed = " but ".join(f"{p} is {h}x{w}" for (h, w), p in sizes.items())
                self._odd_path = self.locate(row).path
                return
        if sizes:
            self._declare(*sizes)

    def check_batchable(self, fields: Sequence[str]) -> None:
        if self._mixed and "image" in fields:
            raise DataError(
                f"The images differ in size, so they can't form a batch: {self._mixed}. Pass "
                "image_size=(height, width), or use a transform from jaxdata.images.",
                path=self._odd_path,
            )

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        return {
            name: self._images(rows, decoding) if name == "image" else self._stored[name][rows]
            for name in fields
        }

    def _images(self, rows: np.ndarray, decoding: Decoding) -> np.ndarray:
        file_versions = [self.file_versions[row] for row in rows.tolist()]
        return codec.decode_column(
            _Contents(file_versions),
            self.spec["image"],
            size=self._size,
            decoding=decoding,
            locate=lambda i: Location(file_versions[i].path, file_versions[i].path),
            exif=True,
            warn=self._warn,
        )

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return "image" not in fields

    def locate(self, row: int) -> Location:
        return Location(path := self.file_versions[row].path, path)

    @functools.cached_property
    def fingerprint(self) -> str:
        names = [composed(name) for name in self._stored["file"]]
        labels = self._stored.get("label", np.empty(0)).tolist()
        # Uncompressed images of one shape all have one size, so look inside a few.
        sample = _Contents([self.file_versions[row] for row in evenly_spaced(len(self), 2)])
        contents = [hashlib.sha256(data).hexdigest() for data in sample]
        return digest(
            names, [file_version.size for file_version in self.file_versions], labels, contents
        )
