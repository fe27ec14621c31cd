"""The cache folder: where entries live, how they are locked and published, listed and cleared."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxdata._core.cache.store import MANIFEST, NewerFormatError, Store
from jaxdata._core.errors import CacheWriteError, DataError, advise, log, writing

#: The folder of JAX's compilation cache, for the command line.
COMPILED = "compiled-" + "0" * 32
#: The folder of `notes`.
NOTES = "notes-" + "0" * 32
# What we write and nothing else: stores, offset indices, inflated records, compiled programs,
# notes, and their leftovers.
_OURS = re.compile(
    r"(columns|offsets|inflated|compiled|notes)-[0-9a-f]{32}(\.lock|\.partial(-[0-9a-f]{32})?)?"
)


def cache_root() -> Path:
    """`JAXDATA_CACHE_DIR`, or the user's cache folder."""
    if chosen := os.environ.get("JAXDATA_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("jaxdata")


def local_folder(path: str | os.PathLike[str] | None) -> Path | None:
    """A user's `path=` for a store, made absolute."""
    if "://" in str(path):
        raise ValueError("The rows are memory-mapped, so path must be a local folder, not a URL.")
    return None if path is None else Path(path).expanduser().absolute()


class TemporaryFolder:
    """A new folder that goes when this object does, or when the process that made it ends."""

    def __init__(self) -> None:
        with writing(Path(tempfile.gettempdir())):
            self.path = Path(tempfile.mkdtemp(prefix="jaxdata-"))
        weakref.finalize(self, _remove_own, self.path, os.getpid())


def _remove_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves it to its parent
        shutil.rmtree(folder, ignore_errors=True)


_for_good: list[TemporaryFolder] = []


def scratch_folder() -> Path:
    """A new folder that goes when this process ends."""
    _for_good.append(TemporaryFolder())
    return _for_good[-1].path


def warn_unwritable(error: OSError) -> None:
    """Say that the shared cache is not used."""
    advise(
        f"Can't write the cache in {cache_root()} ({error.strerror}); reading goes on without it. "
        "Set JAXDATA_CACHE_DIR to a writable folder with room."
    )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold `path` against other processes and hosts. A killed process lets go."""
    import filelock

    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(path.with_name(f"{path.name}.lock")).acquire()
    with held:
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write a file under; it becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial-{uuid.uuid4().hex}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def open_store(folder: Path) -> Store | None:
    """The store in a folder, or None when it is absent or damaged."""
    if not os.path.exists(folder):
        return None
    try:
        return Store(folder)
    except NewerFormatError:
        raise
    except (DataError, PermissionError) as error:
        log.info("Rebuilding: %s", error)
        return None


def ensure_stores(
    folders: Sequence[Path], build: Callable[[list[Path]], None], resumable: bool = False
) -> list[Store]:
    """Open stores, first building any that is absent or damaged, once among all who ask.

    `build` gets an empty folder for each store to make, named like it plus ".partial". If it is
    `resumable`, the folder holds what an unfinished build left, and is kept when this one fails.
    """
    stores = {folder: open_store(folder) for folder in folders}
    with contextlib.ExitStack() as locks:
        for folder in sorted(folder for folder in folders if stores[folder] is None):
            locks.enter_context(locked(folder))
            stores[folder] = open_store(folder)
        missing = [folder for folder in folders if stores[folder] is None]
        partials = [folder.with_name(f"{folder.name}.partial") for folder in missing]
        for partial in partials:
            if not resumable:
                shutil.rmtree(partial, ignore_errors=True)
                locks.callback(shutil.rmtree, partial, ignore_errors=True)
            with writing(partial):
                partial.mkdir(exist_ok=resumable)
        if missing:
            build(partials)
        for partial, folder in zip(partials, missing, strict=True):
            shutil.rmtree(folder, ignore_errors=True)
            with writing(folder):
                partial.rename(folder)
        return [stores[folder] or Store(folder) for folder in folders]


def own_store(
    parent: Path | None, name: str, build: Callable[[list[Path]], None], resumable: bool = False
) -> Store:
    """`ensure_stores` in a user's folder, or else in one that lasts as long as the store."""
    temporary = None
    try:
        if parent is None:
            temporary = TemporaryFolder()
            parent = temporary.path
        (store,) = ensure_stores([parent / name], build, resumable)
    except CacheWriteError as error:  # there is no reading on without it
        raise OSError(error.errno, error.strerror, error.filename) from None
    store.temporary = temporary
    return store


def entries() -> list[dict[str, Any]]:
    """What jaxdata wrote in the cache folder: path, kind, bytes and title of each entry."""
    found = []
    for path in sorted(cache_root().glob("*")):
        match = _OURS.fullmatch(path.name)
        if not match or path.is_symlink() or path.suffix == ".lock":
            continue
        title = "unfinished" if path.suffix else ""
        with contextlib.suppress(OSError, ValueError, KeyError):
            title = title or json.loads((path / MANIFEST).read_bytes())["title"]
        size = sum(file.lstat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))
        found.append({"path": str(path), "kind": match[1], "bytes": size, "title": title})
    return found


def clear() -> list[dict[str, Any]]:
    """Delete those entries, waiting for any that is being built, and return them."""
    found = entries()
    for entry in found:
        path = Path(entry["path"])
        if path.is_dir():
            with locked(path.with_suffix("")):
                shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    for lock in cache_root().glob("*.lock"):
        if _OURS.fullmatch(lock.name) and not lock.with_suffix(".partial").exists():
            lock.unlink(missing_ok=True)
    return found
