"""Temporary copies of remote shards that had to be downloaded whole, kept until the process ends.

Nothing is evicted: shuffled epochs touch all shards alike, so no copy is worth more than another.
"""

import contextlib
import os
import shutil
import threading
import uuid
from collections.abc import Iterable
from pathlib import Path

from jaxdata._core.cache.folder import scratch_folder
from jaxdata._core.errors import RemoteError, log
from jaxdata._core.source import FileVersion
from jaxdata._io.access import check_unchanged, read_chunks

MAX_BYTES = 64 << 30


class Spool:
    """Takes up to `MAX_BYTES`, and up to half of what was free in the temporary folder."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._folder: Path | None = None
        self._room = self._used = 0
        self._copies: dict[FileVersion, str] = {}

    def folder(self) -> Path:
        """The folder, made on first use."""
        with self._lock:
            if self._folder is None:
                self._folder = scratch_folder()
                self._room = shutil.disk_usage(self._folder).free // 2
            return self._folder

    def find(self, version: FileVersion) -> str | None:
        """The copy of a file, if there is one."""
        copy = self._copies.get(version)
        return copy if copy and os.path.exists(copy) else None

    def download(self, version: FileVersion) -> str | None:
        """The copy of a file, made now if there is none; None if there is no room for it."""

        def chunks() -> Iterable[bytes]:
            yield from read_chunks(version)
            check_unchanged(version)

        return self.find(version) or self.keep(version, chunks())

    def keep(self, version: FileVersion, chunks: Iterable[bytes]) -> str | None:
        """Copy a file. With no room, return None and leave the rest of `chunks` unread."""
        try:
            copy = self.folder() / uuid.uuid4().hex
        except OSError:
            return None
        with self._lock:
            if self._used + version.size > min(self._room, MAX_BYTES):
                return None
            self._used += version.size
        try:
            with copy.open("wb") as file:
                for chunk in chunks:
                    file.write(chunk)
        except BaseException as error:
            with contextlib.suppress(OSError):
                copy.unlink()
            with self._lock:
                self._used -= version.size
            if not isinstance(error, OSError) or isinstance(error, RemoteError):
                raise
            log.info("Keeping no copy of %s: %s", version.path, error)
            return None
        self._copies[version] = str(copy)
        return str(copy)


SPOOL = Spool()
