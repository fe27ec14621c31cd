"""Decoded columns on disk: the format of caches and of stored generators.

A store is a folder. `jaxdata.json` gives the format version, the row count, the fields, and each
file's size and CRC-32. Nothing is pickled, so opening one runs no code. Field i is `i.bin`:

- dense: a C-order array;
- flat (numbers whose first length alone varies): all rows' items end to end, with each row's end
  offset, in items, as int64 in `i.idx`;
- any other: packed values, with end offsets in bytes in `i.idx`.

Version 1 packed flat fields too. Saved states know a store by the sizes and CRCs that its files
would have in version 1, which version 2 keeps under `identity`.
"""

import collections
import contextlib
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata._core.cache.memory_map import map_file
from jaxdata._core.cache.notes import read_note, write_note
from jaxdata._core.cache.shared import MANIFEST, cache_root, mark_open
from jaxdata._core.cache.values import pack, unpack
from jaxdata._core.errors import DataError, writing
from jaxdata._core.fields import (
    Batch,
    Field,
    Spec,
    collate,
    field_to_json,
    is_dense,
    is_flat,
    items_of,
    object_array,
)
from jaxdata._core.fingerprint import digest
from jaxdata._core.rows import Rows, take_spans
from jaxdata._core.source import STRICT, Column, Decoding, FileVersion, Source

VERSION = 2

# A larger file would delay every start, so it is verified once, and again only when its inode or
# its change time, which no write can keep, is another.
_VERIFY_BYTES = 256 << 20

#: Each file's size and CRC-32, by name.
FileChecksums = dict[str, list[int]]


class NewerFormatError(DataError):
    """A store that a later release wrote. It is left alone."""


class StoreWriter:
    """Appends batches to a store. It is one only once `finish` has written the manifest.

    A cache is known by what it caches, so without `identified` it skips the work for `identity`.
    `after` is an unfinished store in the folder, to append to.
    """

    def __init__(
        self, folder: Path, spec: Spec, identified: bool = True, after: "Store | None" = None
    ) -> None:
        self._folder, self._spec, self._identified = folder, spec, identified
        self.rows = 0
        self._files: FileChecksums = {}
        self._as_version_1: FileChecksums = {}
        self._items: collections.Counter[str] = collections.Counter()
        if after is not None:
            self._items.update({name: len(after._values[name]) for name in after._flat})
            self.rows, self._files = len(after), dict(after._manifest["files"])
        self.append({name: collate([], field) for name, field in spec.items()})

    def append(self, batch: Batch) -> None:
        """Add rows that fit the spec."""
        for i, (name, field) in enumerate(self._spec.items()):
            column = batch[name]
            if is_dense(field):
                self._write({f"{i}.bin": _bytes(column, field)})
            elif not is_flat(field):
                self._write(_packed(i, column, self._files))
            else:
                ends = self._items[name] + np.cumsum([*map(len, column)], dtype="<i8")
                items = items_of(column, field)
                self._write({f"{i}.idx": ends.tobytes(), f"{i}.bin": _bytes(items, field)})
                self._items[name] += len(items)
                if self._identified:
                    _count(self._as_version_1, _packed(i, column, self._as_version_1))
        self.rows += len(column)

    def _write(self, parts: Mapping[str, Any]) -> None:
        for name, data in parts.items():
            # Reopened each time: a wide table would otherwise run out of file descriptors.
            with writing(self._folder / name), open(self._folder / name, "ab") as file:
                file.write(data)
        _count(self._files, parts)

    def finish(self, title: str) -> None:
        """Write the manifest of the rows so far; `title` says what the store is of."""
        manifest = {
            "version": VERSION,
            "title": title,
            "rows": self.rows,
            "fields": [[name, field_to_json(field)] for name, field in self._spec.items()],
            "files": self._files,
            "identity": self._as_version_1,
        }
        path = self._folder / MANIFEST
        draft = path.with_suffix(".json.new")
        with writing(path):
            draft.write_text(json.dumps(manifest | {"digest": digest(manifest)}))
            draft.replace(path)


def _bytes(array: np.ndarray, field: Field) -> memoryview:
    return np.ascontiguousarray(array, field.dtype).reshape(-1).view(np.uint8).data


def _packed(i: int, column: np.ndarray, before: FileChecksums) -> dict[str, bytes]:
    packed = [pack(value) for value in column]
    ends = before.get(f"{i}.bin", [0])[0] + np.cumsum([*map(len, packed)], dtype="<i8")
    return {f"{i}.idx": ends.tobytes(), f"{i}.bin": b"".join(packed)}


def _count(checksums: FileChecksums, parts: Mapping[str, Any]) -> None:
    for name, data in parts.items():
        size, crc = checksums.get(name, (0, 0))
        checksums[name] = [size + len(data), zlib.crc32(data, crc)]


class Store(Source):
    """A store, opened and checked. It pickles by reference, unless it is temporary or was deleted.

    An `unfinished` one may have bytes past those that its manifest counts, which are cut off. Its
    files are checksummed at any size, as its machine may have gone down.
    """

    #: What keeps a temporary store's folder.
    temporary: object = None

    def __init__(self, folder: Path, unfinished: bool = False) -> None:
        self.folder = folder
        self._hold = mark_open(folder) if folder.parent == cache_root() else None
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["version"] > VERSION:
                raise NewerFormatError(
                    f"{folder} has format version {manifest['version']}, and this jaxdata reads "
                    f"up to {VERSION}. Upgrade jaxdata.",
                    path=str(folder),
                )
            if manifest.pop("digest") != digest(manifest):
                raise ValueError(f"{MANIFEST} fails its checksum")
            if unfinished and manifest["version"] != VERSION:
                raise ValueError("an earlier release began it")
            files = {
                name: self._load(folder / name, size, crc, unfinished)
                for name, (size, crc) in manifest["files"].items()
            }
            self._open(manifest, files)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            problem = f"is missing or damaged ({error}). Delete it to have it rebuilt."
            raise DataError(f"{folder} {problem}", path=str(folder)) from None

    def _load(self, path: Path, size: int, crc: int, unfinished: bool) -> np.ndarray:
        status = path.stat()
        if unfinished and status.st_size > size:
            os.truncate(path, size)
        elif status.st_size != size:
            raise ValueError(f"{path.name} has {status.st_size} bytes, not {size}")
        data = map_file(path)
        key = ["verified", status.st_ino, status.st_ctime_ns, crc]
        once = size > _VERIFY_BYTES and not unfinished
        # Every new host would have to read a user's store, as the notes don't travel with it.
        if once and not self._hold and status.st_ctime <= (self.folder / MANIFEST).stat().st_mtime:
            return data
        if not (once and read_note(key)):
            if zlib.crc32(data.data) != crc:
                raise ValueError(f"{path.name} fails its checksum")
            if once:
                with contextlib.suppress(OSError), open(path) as file:
                    os.fsync(file)  # or a power cut could change it, and not its times
                write_note(key, True)
        return data

    def _open(self, manifest: Mapping[str, Any], files: Mapping[str, np.ndarray]) -> None:
        self._manifest, self._files = manifest, files
        self._length: int = manifest["rows"]
        identity = manifest["files"] | manifest.get("identity", {})
        self.fingerprint = digest(self._length, identity)
        self.spec = {name: Field(**field) for name, field in manifest["fields"]}
        self.file_versions = [FileVersion(str(self.folder), self._length, digest(identity))]
        self._values: Batch = {}
        self._ends: Batch = {}
        self._flat = {n for n, f in self.spec.items() if is_flat(f) and manifest["version"] > 1}
        for i, (name, field) in enumerate(self.spec.items()):
            data, count = files[f"{i}.bin"], self._length
            if not is_dense(field):
                self._ends[name] = ends = files[f"{i}.idx"].view("<i8")
                count = ends[-1] if len(ends) else 0
            if is_dense(field) or name in self._flat:
                item = [length for length in field.shape if length is not None]
                data = data.view(field.dtype).reshape(count, *item)
            self._values[name] = data

    def __getstate__(self) -> tuple:
        by_value = self.temporary or not (self.folder / MANIFEST).exists()
        return self.folder, self._manifest, by_value and self._files

    def __setstate__(self, state: tuple) -> None:
        self.folder, manifest, files = state
        if files:
            self.temporary = True
            self._open(manifest, files)
            return
        Store.__init__(self, self.folder)
        if self._manifest["files"] != manifest["files"]:
            problem = "has changed since the dataset was pickled. Make the dataset again."
            raise DataError(f"{self.folder} {problem}", path=str(self.folder))

    def __len__(self) -> int:
        return self._length

    def only_row(self) -> Batch:
        """The values of a store of one dense row, without a copy."""
        return {name: values[0, ...] for name, values in self._values.items()}

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return True

    def column(self, rows: Rows, field: str) -> Column | None:
        return None if field in self._ends else Column(self._values[field], rows)

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        return {name: self._read(name, rows, name not in decoding.borrowed) for name in fields}

    def _read(self, name: str, rows: np.ndarray, copy: bool) -> np.ndarray:
        values = self._values[name]
        if name not in self._ends:
            return (
                values.take(rows, 0) if copy else object_array([values[i] for i in rows.tolist()])
            )
        spans = zip(*(bounds.tolist() for bounds in self._bounds(name, rows)), strict=True)
        if name in self._flat:
            return object_array([np.array(values[start:stop], copy=copy) for start, stop in spans])
        data = values.data
        return collate([unpack(data[start:stop], copy) for start, stop in spans], self.spec[name])

    def _bounds(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends = self._ends[name]
        return ends[rows - 1] * (rows > 0), ends[rows]

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        if not self._flat.issuperset(fields):
            return super().lengths(rows, fields)
        return {name: -np.subtract(*self._bounds(name, rows)) for name in fields}

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        batch: Batch = {}
        for name in fields:
            values = self._values[name]
            if name in self._flat:
                firsts = self._bounds(name, rows)[0]
            elif name not in self._ends:
                firsts = rows * values.shape[1]
                values = values.reshape(len(values) * values.shape[1], *values.shape[2:])
            else:
                return super().read_spans(rows, fields, starts, stops)
            batch[name] = take_spans(values, firsts + starts, firsts + stops)
        return batch
