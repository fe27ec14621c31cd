"""Small JSON values that the shared cache keeps, such as the checksums of files.

A note may be lost at any time: when it is damaged, or the cache is cleared or can't be written.
"""

import contextlib
import hashlib
import json
import os
from typing import Any

from jaxdata._core.cache.shared import NOTES, cache_root
from jaxdata._core.errors import FileAccessError
from jaxdata._core.fingerprint import digest
from jaxdata._core.source import FileVersion

# A smaller file is read about as soon as its note would be, and a dataset may have a million.
_NOTED_BYTES = 256 << 10


def read_note(key: Any) -> Any:
    """The value that was noted under a JSON key, or None."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        value, checksum = json.loads((cache_root() / NOTES / digest(key)).read_bytes())
        if checksum == digest(key, value):
            return value
    return None


def write_note(key: Any, value: Any) -> None:
    """Note a JSON value under a JSON key."""
    folder = cache_root() / NOTES
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / digest(key)).write_text(json.dumps([value, digest(key, value)]))


def file_checksum(version: FileVersion) -> str:
    """The SHA-256 of a local file, which is read again only if its size, times or inode change.

    A remote object or a store is not read, and gives a digest of its size and version.

    Raises:
        FileAccessError: The file is no longer of this version.
    """
    if version.changed is None:
        return digest(version.size, version.modified)
    with contextlib.suppress(FileNotFoundError), open(version.path, "rb") as file:
        key = [version, os.fstat(file.fileno()).st_ino]
        if checksum := read_note(key):
            return checksum
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) == (version.size, version.modified):
            if version.size >= _NOTED_BYTES:
                write_note(key, checksum)
            return checksum
    raise FileAccessError(
        f"{version.path} has changed since it was opened; open the dataset again.",
        path=version.path,
    )
