"""`Dataset.cache`."""

from concurrent.futures import Executor
from pathlib import Path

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
from jaxdata._core.errors import CacheWriteError
from jaxdata._core.fields import Batch
from jaxdata._core.fingerprint import batch_digest, digest, evenly_spaced
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.transforms.map import Mapped
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper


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
    name = _name(view, key, path)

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
    return View.of(Cached(view, {field: [Part(store)] for field in view.fields}))


def _name(view: View, key: str, path: Path | None) -> str:
    """The store's name. A function can't be hashed, but some of its results can."""

    def name_by(sample: Batch) -> str:
        return f"columns-{digest(key, batch_digest(sample))}"

    name = name_by(view.read(evenly_spaced(len(view.rows), 4), ANY_SHAPE))
    if path is None or not (count := _rows_to_sample(view)):
        return name
    rows = evenly_spaced(len(view.rows), count)
    sample = view.read(rows, ANY_SHAPE)
    # Release 0.1 named a store by four rows. It serves as long as it agrees with the wider sample.
    if (store := open_store(path / name)) is not None:
        return (
            name if name_by(store.read(rows, view.fields)) == name_by(sample) else name_by(sample)
        )
    return name_by(sample)


def _rows_to_sample(view: View) -> int:
    source = view.source
    if not isinstance(source, Wrapper) or view.is_decoded:
        return 0
    own = source.sampled_rows if isinstance(source, Mapped) else 0
    return max([own, *map(_rows_to_sample, source.inputs(view.rows, view.fields))])
