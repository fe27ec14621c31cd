"""`Dataset.cache`."""

from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from jaxdata._core.cache.build import build_store
from jaxdata._core.cache.cached import DECODERS, Cached, Part
from jaxdata._core.cache.folder import (
    cache_root,
    ensure_stores,
    open_store,
    own_store,
    warn_unwritable,
)
from jaxdata._core.cache.policy import prepare
from jaxdata._core.cache.store import VERSION
from jaxdata._core.errors import CacheWriteError, listing, log
from jaxdata._core.fields import Batch
from jaxdata._core.fingerprint import batch_digest, differing, digest, evenly_spaced
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.transforms.map import Mapped
from jaxdata._core.view import View
from jaxdata._core.workers.processes import WHY_WORKERS_DIFFER
from jaxdata._core.wrapper import Marked, Wrapper


def cache_view(
    view: View, path: Path | None, title: str, version: str | int | None, executor: Executor | int
) -> View:
    """A view of the same rows, decoded on an executor or by so many processes."""
    source = view.source
    if path is None:
        prepare(view, "look")
        changed = isinstance(source, Wrapper) and any(map(source.changes, view.fields))
        if view.is_decoded and not changed:
            return view
        key = digest(VERSION, DECODERS, source.file_versions, view.fingerprint())
    else:
        key = digest(view.fingerprint(), [version[1:3] for version in source.file_versions])
    key = key if version is None else digest(key, "version", version)
    name, rows, sample = _name(view, key, path)

    def build(folder: Path) -> None:
        build_store(view, folder, title, executor)

    if path is None and source.cacheable:
        try:
            (store,) = ensure_stores([cache_root() / name], lambda folders: build(folders[0]))
        except CacheWriteError as error:
            warn_unwritable(error)
            return view
    else:
        store = own_store(path, name, build, resumable=path is not None)
    may_differ = (path is not None or executor != 0) and _rows_to_sample(view)
    if may_differ and (fields := differing(store.read(rows, view.fields), sample)):
        log.warning(
            "%s in the cache %s differs from what the function gives here. %s Mend that, and "
            "delete the cache.",
            listing(fields),
            store.folder,
            WHY_WORKERS_DIFFER,
        )
    view = view if version is None else View.of(Marked(view, "version", version))
    return View.of(Cached(view, {field: [Part(store)] for field in view.fields}))


def _name(view: View, key: str, path: Path | None) -> tuple[str, np.ndarray, Batch]:
    """The store's name, and the sampled rows in it. A function can't be hashed; results can."""

    def name_by(sample: Batch) -> str:
        return f"columns-{digest(key, batch_digest(sample))}"

    rows = evenly_spaced(len(view.rows), 4)
    name = name_by(sample := view.read(rows, ANY_SHAPE))
    if path is not None and (count := _rows_to_sample(view)):
        rows = evenly_spaced(len(view.rows), count)
        sample = view.read(rows, ANY_SHAPE)
        # Release 0.1 named a store by four rows. It serves while it agrees with the wider sample.
        store = open_store(path / name)
        if store is None or differing(store.read(rows, view.fields), sample):
            name = name_by(sample)
    return name, rows, sample


def _rows_to_sample(view: View) -> int:
    source = view.source
    if not isinstance(source, Wrapper) or view.is_decoded:
        return 0
    own = source.sampled_rows if isinstance(source, Mapped) else 0
    return max([own, *map(_rows_to_sample, source.inputs(view.rows, view.fields))])
