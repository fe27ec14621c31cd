"""`Dataset.cache`."""

import shutil
from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from jaxdata._core.cache.build import build_stores
from jaxdata._core.cache.cached import DECODERS, Cached
from jaxdata._core.cache.folder import (
    cache_root,
    ensure_stores,
    own_store,
    warn_unwritable,
)
from jaxdata._core.cache.policy import prepare
from jaxdata._core.cache.store import VERSION
from jaxdata._core.errors import CacheWriteError
from jaxdata._core.fields import Batch
from jaxdata._core.fingerprint import (
    array_digest,
    batch_digest,
    check_workers_agree,
    digest,
    evenly_spaced,
)
from jaxdata._core.migrate import cache_of_0_1_serves
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.view import View
from jaxdata._core.wrapper import Marked, Wrapper, walk


def cache_view(
    view: View, path: Path | None, title: str, version: str | int | None, executor: Executor | int
) -> View:
    """A view of the same rows, decoded on an executor or by so many processes."""
    source = view.source
    if path is None:
        prepare(view, "look")
        changed = isinstance(source, Wrapper) and source.changes_any(view.fields)
        if view.is_decoded and not changed:
            return view
    name, rows, sample = _name(view, path, version)

    def build(folders: list[Path]) -> None:
        build_stores(view, {folders[0]: view.fields}, title, executor)

    if path is None and source.cacheable:
        try:
            (store,) = ensure_stores([cache_root() / name], build)
        except CacheWriteError as error:
            warn_unwritable(error)
            return view
    else:
        store = own_store(path, name, build, resumable=path is not None)
    if (path is not None or executor != 0) and _rows_to_sample(view):
        try:
            check_workers_agree(store.read(rows, view.fields), sample)
        except ValueError:
            shutil.rmtree(store.folder, ignore_errors=True)
            raise
    marked = view if version is None else View.of(Marked(view, "version", version))
    return View.of(Cached(marked, store))


def _name(
    view: View, path: Path | None, version: str | int | None
) -> tuple[str, np.ndarray, Batch]:
    """The store's name, and the sampled rows in it. A function can't be hashed; results can."""
    files = view.source.file_versions
    if path is None:
        key = digest(VERSION, DECODERS, files, view.fingerprint())
    else:
        key = digest(view.fingerprint(), [file[1:3] for file in files])
    for part in walk(view):
        # Renaming a key=value folder changes rows, but no file.
        for field in filter(part.source.partitions.__contains__, part.fields):
            key = digest(key, array_digest(part.source.partitions[field]))
    if version is not None:
        key = digest(key, "version", version)

    def sampled(count: int) -> tuple[str, np.ndarray, Batch]:
        rows = evenly_spaced(len(view.rows), count)
        sample = view.read(rows, ANY_SHAPE)
        return f"columns-{digest(key, batch_digest(sample))}", rows, sample

    narrow, count = sampled(4), _rows_to_sample(view)
    if path is None or not count:
        return narrow
    name, rows, sample = sampled(count)
    return narrow[0] if cache_of_0_1_serves(path / narrow[0], rows, sample) else name, rows, sample


def _rows_to_sample(view: View) -> int:
    """How many rows stand for the uncached functions behind a view; 0 if there are none."""
    source = view.source
    if not isinstance(source, Wrapper) or view.is_decoded:
        return 0
    return max([source.sampled_rows, *map(_rows_to_sample, source.inputs(view.rows, view.fields))])
