"""Where stores and copies are written, and how they are locked and published."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxdata._core.cache.shared import cache_root, make_room
from jaxdata._core.cache.store import NewerFormatError, Store
from jaxdata._core.cache.temporary import TemporaryFolder
from jaxdata._core.errors import CacheWriteError, DataError, StrPath, advise, log, writing


def local_folder(path: StrPath | None) -> Path | None:
    """A user's `path=` for a store, made absolute."""
    if "://" in str(path):
        raise ValueError("The rows are memory-mapped, so path must be a local folder, not a URL.")
    return None if path is None else Path(path).expanduser().absolute()


def warn_unwritable(error: OSError) -> None:
    """Say that the shared cache is not used."""
    advise(
        f"Can't write the cache in {cache_root()} ({error.strerror}); reading goes on without it. "
        "Set JAXDATA_CACHE_DIR to a writable folder with room."
    )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold `path` against other processes and hosts. A killed process lets go.

    An entry of the shared cache must be open when the block ends, as room is then made for it.
    """
    import filelock

    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(path.with_name(f"{path.name}.lock")).acquire()
    with held:
        yield
    if path.parent == cache_root():
        make_room(path)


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
        elif parent.resolve() == cache_root().resolve():
            # The user's own store is no entry of the shared cache, to be evicted or cleared.
            with contextlib.suppress(OSError):
                parent.mkdir(parents=True, exist_ok=True)
                (parent / f"{name}.keep").touch()
        (store,) = ensure_stores([parent / name], build, resumable)
    except CacheWriteError as error:  # there is no reading on without it
        raise OSError(error.errno, error.strerror, error.filename) from None
    store.temporary = temporary
    return store
