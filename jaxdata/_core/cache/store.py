"""Decoded columns on disk: the format of caches and of spooled generators.

A store is a folder. `jaxdata.json` gives the format version, the row count, the fields, and each
file's size and CRC-32. Field i is `i.bin`: a C-order array when it is dense, and otherwise packed
values whose int64 end offsets are `i.idx`. Nothing is pickled, so opening one runs no code.
"""

import contextlib
import functools
import json
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError
from jaxdata._core.fields import (
    Batch,
    Field,
    Spec,
    as_value,
    collate,
    field_to_json,
    is_dense,
    objects,
)
from jaxdata._core.fingerprint import digest
from jaxdata._core.source import STRICT, Decoding, FileVersion, Source

VERSION = 1
MANIFEST = "jaxdata.json"
# Larger files are only checked for their size on opening; reading them whole would take too long.
_VERIFY_BYTES = 256 << 20
# A map holds a file descriptor, so small files are read instead.
_MAP_BYTES = 1 << 20


class NewerFormatError(DataError):
    """A store that a later release wrote. It is left alone."""


def pack(value: Any) -> bytes:
    """One value as bytes: a tag, then text, or a shape with raw elements or with packed items."""
    if isinstance(value, bytes):
        return b"b" + value
    if isinstance(value, str):
        return b"s" + value.encode(errors="surrogatepass")
    array = as_value(value)
    shape = struct.pack(f"<B{array.ndim}q", array.ndim, *array.shape)
    if array.dtype != object:
        name = array.dtype.name.encode()
        return b"a" + shape + bytes([len(name)]) + name + array.tobytes()
    items = [pack(item) for item in array.flat]
    return b"o" + shape + struct.pack(f"<{len(items)}q", *map(len, items)) + b"".join(items)


@functools.cache
def _dtype(name: bytes) -> np.dtype:
    return Field((), name.decode()).dtype


def unpack(data: memoryview) -> Any:
    """The inverse of `pack`, as a fresh value."""
    tag = chr(data[0])
    if tag in "bs":
        return bytes(data[1:]) if tag == "b" else str(data[1:], "utf-8", "surrogatepass")
    shape = struct.unpack_from(f"<{data[1]}q", data, 2)
    at = 2 + 8 * len(shape)
    if tag == "a":
        start = at + 1 + data[at]
        dtype = _dtype(bytes(data[at + 1 : start]))
        return np.frombuffer(data[start:], dtype).reshape(shape).copy()
    count = int(np.prod(shape))
    ends = np.cumsum([at + 8 * count, *struct.unpack_from(f"<{count}q", data, at)]).tolist()
    items = [unpack(data[ends[i] : ends[i + 1]]) for i in range(count)]
    return objects(items).reshape(shape)


class StoreWriter:
    """Appends batches to a store. It is one only once `finish` has written the manifest."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder, self._spec = folder, spec
        self._rows = 0
        self._files: dict[str, list[int]] = {}
        self.append({name: collate([], field) for name, field in spec.items()})

    def append(self, batch: Batch) -> None:
        """Add rows that fit the spec."""
        for i, (name, field) in enumerate(self._spec.items()):
            column = batch[name]
            if is_dense(field):
                flat = np.ascontiguousarray(column, field.dtype).reshape(-1)
                self._write(f"{i}.bin", flat.view(np.uint8).data)
                continue
            packed = [pack(value) for value in column]
            before = self._files.get(f"{i}.bin", [0])[0]
            ends = before + np.cumsum([len(value) for value in packed], dtype="<i8")
            self._write(f"{i}.idx", ends.tobytes())
            self._write(f"{i}.bin", b"".join(packed))
        self._rows += len(column)

    def _write(self, name: str, data: bytes | memoryview) -> None:
        # Reopened each time: a wide table would otherwise run out of file descriptors.
        with open(self._folder / name, "ab") as file:
            file.write(data)
        size, crc = self._files.get(name, (0, 0))
        self._files[name] = [size + len(data), zlib.crc32(data, crc)]

    def finish(self, title: str) -> None:
        """Write the manifest; `title` says what the store is of."""
        manifest = {
            "version": VERSION,
            "title": title,
            "rows": self._rows,
            "fields": [[name, field_to_json(field)] for name, field in self._spec.items()],
            "files": self._files,
        }
        (self._folder / MANIFEST).write_text(json.dumps(manifest | {"digest": digest(manifest)}))


class Store(Source):
    """A store, opened and checked."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["version"] > VERSION:
                raise NewerFormatError(
                    f"{folder} has format version {manifest['version']}, and this jaxdata reads "
                    f"up to {VERSION}. Upgrade jaxdata."
                )
            if manifest.pop("digest") != digest(manifest):
                raise ValueError(f"{MANIFEST} fails its checksum")
            self._open(manifest)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"{folder} is damaged ({error}). Delete it to have it rebuilt."
            ) from None

    def _open(self, manifest: Mapping[str, Any]) -> None:
        self._length: int = manifest["rows"]
        self._files = manifest["files"]
        self.spec = {name: Field(**field) for name, field in manifest["fields"]}
        self.file_versions = [FileVersion(str(self._folder), self._length, digest(self._files))]
        self.dense: Batch = {}
        self._packed: dict[str, tuple[memoryview, np.ndarray]] = {}
        for i, (name, field) in enumerate(self.spec.items()):
            data = self._load(f"{i}.bin")
            if is_dense(field):
                shape: Any = (self._length, *field.shape)
                self.dense[name] = data.view(field.dtype).reshape(shape)
            else:
                self._packed[name] = data.data, self._load(f"{i}.idx").view("<i8")

    def _load(self, name: str) -> np.ndarray:
        path, (size, crc) = self._folder / name, self._files[name]
        if path.stat().st_size != size:
            raise ValueError(f"{name} has {path.stat().st_size} bytes, not {size}")
        if size < _MAP_BYTES:
            data = np.fromfile(path, np.uint8)
        else:
            data = np.asarray(np.memmap(path, np.uint8, "r"))
        if size <= _VERIFY_BYTES and zlib.crc32(data.data) != crc:
            raise ValueError(f"{name} fails its checksum")
        return data

    def __len__(self) -> int:
        return self._length

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self._length, self._files)

    def is_decoded(self, fields: Sequence[str]) -> bool:
        return True

    def arrays(self, fields: Sequence[str]) -> Batch | None:
        with contextlib.suppress(KeyError):
            return {name: self.dense[name] for name in fields}
        return None

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        return {name: self._column(name, rows) for name in fields}

    def _column(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name in self.dense:
            return self.dense[name].take(rows, 0)
        data, ends = self._packed[name]
        starts = np.where(rows > 0, ends[rows - 1], 0)
        spans = zip(starts.tolist(), ends[rows].tolist(), strict=True)
        return collate([unpack(data[start:stop]) for start, stop in spans], self.spec[name])
