"""Files by `str` path, on a local disk, in an object store or on a web server."""

import contextlib
import errno
import glob as globbing
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from jaxdata._core.errors import StrPath
from jaxdata._core.source import FileVersion
from jaxdata._io import remote
from jaxdata._io.url import Url

_URL = re.compile(r"(?!file://)[a-z][a-z0-9]+://")
_HIDDEN = re.compile(
    r"\..*|~\$.*|__MACOSX|__pycache__|thumbs\.db|desktop\.ini|@eaDir|\$RECYCLE\.BIN|lost\+found"
    r"|System Volume Information",
    re.IGNORECASE,
)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is hidden, or one that an operating system keeps for itself."""
    return _HIDDEN.fullmatch(name) is not None


def is_remote(path: str) -> bool:
    """Whether a path is a URL."""
    return _URL.match(path) is not None


def normalize(path: StrPath) -> str:
    """An absolute path, or a `Url`, without a closing slash."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path or a URL, got {path!r:.200}.")
    if isinstance(path, Url):
        return path
    # pathlib folds the two slashes of a URL into one.
    text = re.sub(r"^(gs|s3|https?):/(?!/)", r"\1://", os.fsdecode(path))
    if is_remote(text):
        return Url.of(text if "?" in text else text.rstrip("/"))
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))


def join(path: str, *parts: str) -> str:
    """A path below a folder."""
    return Url.of(path).below(*parts) if is_remote(path) else os.path.join(path, *parts)


def exists(path: str) -> bool:
    """Whether there is a file or a folder."""
    return remote.kind(path) is not None if is_remote(path) else os.path.exists(path)


def is_dir(path: str) -> bool:
    """Whether there is a folder."""
    return remote.kind(path) == "directory" if is_remote(path) else os.path.isdir(path)


def list_dir(path: str) -> list[str]:
    """The names in a folder, sorted."""
    return sorted(remote.entries(path) if is_remote(path) else os.listdir(path))


def glob(folder: str, pattern: str) -> list[str]:
    """The names below a folder that match, hidden ones too. A subfolder's ends in "/"."""
    if is_remote(folder):
        return remote.glob(folder, pattern)
    found = globbing.glob(pattern, root_dir=folder, recursive=True, include_hidden=True)
    found = [name.replace(os.sep, "/").rstrip("/") for name in found]
    return [f"{name}/" if os.path.isdir(os.path.join(folder, name)) else name for name in found]


def read_bytes(path: str) -> bytes:
    """A whole file."""
    return remote.request(path, "cat_file") if is_remote(path) else Path(path).read_bytes()


def read_range(path: str, start: int, stop: int) -> bytes:
    """Bytes that the file is known to have."""
    if is_remote(path):
        return remote.read_range(path, start, stop)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(stop - start)


def file_version(path: str) -> FileVersion:
    """A file's size and version. Raises an OSError that has `filename`."""
    if is_remote(path):
        return remote.file_version(path)
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "It is a folder, not a file", path)
    return FileVersion(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_versions(paths: Sequence[str]) -> list[FileVersion]:
    """`file_version` of each path, with few requests."""
    far = iter(remote.file_versions(list(filter(is_remote, paths))))
    return [next(far) if is_remote(path) else file_version(path) for path in paths]


def put(local: StrPath, path: str) -> None:
    """Upload a local file. The object appears whole or not at all."""
    remote.request(path, "put_file", os.fspath(local), Url.of(path).full)


def move(source: str, target: str) -> None:
    """Rename a file within one disk or store, replacing any at `target`."""
    if is_remote(source):  # as two requests, each is safe to repeat
        remote.request(source, "cp_file", Url.of(source).full, Url.of(target).full)
        remove(source)
    else:
        os.replace(source, target)


def remove(path: str) -> None:
    """Delete a file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            remote.request(path, "rm_file")
        else:
            os.remove(path)


def make_dirs(path: str) -> None:
    """Make a folder and those above it. Object stores need none, and buckets are never made."""
    if not is_remote(path):
        os.makedirs(path, exist_ok=True)


def walk(folder: str) -> list[str]:
    """All files below a folder, as `glob` names them. A subfolder that can't be read raises."""
    if is_remote(folder):
        return [name for name in remote.glob(folder, "**") if not name.endswith("/")]
    found, seen = [], set()
    for here, subfolders, names in os.walk(folder, onerror=_raise, followlinks=True):
        real = os.path.realpath(here)
        if real in seen:  # a link to a folder that has been read
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
        prefix = Path(here).relative_to(folder).as_posix() + "/"
        found += [prefix.removeprefix("./") + name for name in names]
    return found


def _raise(error: OSError) -> None:
    raise error
