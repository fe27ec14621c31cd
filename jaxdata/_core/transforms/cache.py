"""`Dataset.cache`."""

from pathlib import Path

from jaxdata._core.cache.cached import DECODERS, Cached, Part, fill
from jaxdata._core.cache.folder import cache_root, ensure_stores, own_store, warn_unwritable
from jaxdata._core.cache.policy import prepare
from jaxdata._core.cache.store import VERSION
from jaxdata._core.errors import CacheWriteError
from jaxdata._core.fingerprint import batch_digest, digest, evenly_spaced
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper


def cache_view(view: View, path: Path | None, title: str) -> View:
    """A view of the same rows, decoded."""
    source = view.source
    if path is None:
        prepare(view, "look")
        changed = isinstance(source, Wrapper) and any(map(source.changes, view.fields))
        if view.is_decoded and not changed:
            return view
        key = digest(VERSION, DECODERS, source.file_versions, view.fingerprint())
    else:
        key = digest(view.fingerprint(), [version[1:3] for version in source.file_versions])
    # A function can't be hashed, but a few of its results can.
    sample = view.read(evenly_spaced(len(view.rows), 4), ANY_SHAPE)
    name = f"columns-{digest(key, batch_digest(sample))}"

    def build(folder: Path) -> None:
        fill(view, {folder: view.fields}, title)

    if path is None and source.cacheable:
        try:
            (store,) = ensure_stores([cache_root() / name], lambda folders: build(folders[0]))
        except CacheWriteError as error:
            warn_unwritable(error)
            return view
    else:
        store = own_store(path, name, build)
    return View.of(Cached(view, {field: [Part(store)] for field in view.fields}))
