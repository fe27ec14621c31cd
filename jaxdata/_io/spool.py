"""Temporary copies of remote shards that had to be downloaded whole, kept until the process ends.

Nothing is evicted: shuffled epochs touch all shards alike, so no copy is worth more than another.
"""

import functools
import os
import shutil
import threading
import uuid

from jaxdata._core.cache.folder import replacing
from jaxdata._core.cache.temporary import scratch_folder
from jaxdata._core.errors import RemoteError, log
from jaxdata._core.source import FileVersion
from jaxdata._io.access import check_unchanged, read_chunks

MAX_BYTES = 64 << 30


class Spool:
    """Takes up to `MAX_BYTES`, and up to half of the temporary folder's room."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._used = 0
        #: Gives the folder, which is made on first use.
        self.folder = functools.cache(scratch_folder)
        self._copies: dict[FileVersion, str] = {}
        self._downloading: dict[FileVersion, threading.Lock] = {}

    def find(self, version: FileVersion) -> str | None:
        """The copy of a file, if there is one."""
        copy = self._copies.get(version)
        return copy if copy and os.path.exists(copy) else None

    def download(self, version: FileVersion) -> str | None:
        """The copy of a file, made now if there is none; None if there is no room for it."""
        with self._downloading.setdefault(version, threading.Lock()):
            try:
                return self.find(version) or self._download(version)
            except RemoteError:
                raise
            except OSError as error:
                log.info("Keeping no copy of %s: %s", version.path, error)
                return None

    def _download(self, version: FileVersion) -> str | None:
        with self._lock:
            copy = self.folder() / uuid.uuid4().hex
            room = (shutil.disk_usage(copy.parent).free + self._used) // 2
            if self._used + version.size > min(room, MAX_BYTES):
                return None
            self._used += version.size
        with replacing(copy) as partial, partial.open("wb") as file:
            file.writelines(read_chunks(version))
            check_unchanged(version)
        self._copies[version] = str(copy)
        return str(copy)


SPOOL = Spool()
