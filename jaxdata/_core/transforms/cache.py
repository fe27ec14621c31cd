"""`Dataset.cache`."""

import shutil
from concurrent.futures import Executor
from pathlib import Path

from jaxdata._core import migrate
from jaxdata._core.cache.build import build_stores
from jaxdata._core.cache.cached import Cached
from jaxdata._core.cache.folder import (
    cache_root,
    ensure_stores,
    own_store,
    warn_unwritable,
)
from jaxdata._core.cache.index import content_key
from jaxdata._core.cache.policy import prepare
from jaxdata._core.cache.store import VERSION, Store
from jaxdata._core.errors import CacheWriteError
from jaxdata._core.fingerprint import (
    batch_digest,
    check_workers_agree,
    digest,
    evenly_spaced,
)
from jaxdata._core.identity.entries import kept_store
from jaxdata._core.identity.inputs import USER_CODE, inputs_of
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.view import View
from jaxdata._core.wrapper import Marked, Wrapper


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
    count = _rows_to_sample(view)
    rows = evenly_spaced(len(view), count if count and path else 4)
    sample = view.read(rows, ANY_SHAPE)

    def build(folders: list[Path]) -> None:
        build_stores(view, {folders[0]: view.fields}, title, executor, resumable=True)
        if count and (path or executor != 0):
            try:
                check_workers_agree(Store(folders[0]).read(rows, view.fields), sample)
            except ValueError:
                shutil.rmtree(folders[0], ignore_errors=True)
                raise

    if path is not None:
        parts = [part for part in inputs_of(view) if version is None or part[0] != USER_CODE]
        # The sample stands for installed packages, which count only by their names.
        parts += ("version=", version), ("the sampled rows", batch_digest(sample))
        old = migrate.old_cache(view, path, version, rows, sample)
        store = kept_store(path, "columns", parts, old, build)
    elif source.cacheable:
        name = f"columns-{digest(VERSION, content_key(view), version, batch_digest(sample))}"
        try:
            (store,) = ensure_stores([cache_root() / name], build)
        except CacheWriteError as error:
            warn_unwritable(error)
            return view
    else:
        store = own_store(None, "columns", build)
    marked = view if version is None else View.of(Marked(view, "version", version))
    cached = Cached(marked, store)
    # An entry of 0.1 or 0.2 lacks the fields that folders and their metadata have given since.
    if rest := [name for name in view.fields if name not in store.spec]:
        cached.parts |= cache_view(view.select(rest), path, title, version, executor).source.parts  # type: ignore[attr-defined]
    return View.of(cached)


def _rows_to_sample(view: View) -> int:
    """How many rows stand for the uncached functions behind a view; 0 if there are none."""
    source = view.source
    if not isinstance(source, Wrapper) or view.is_decoded:
        return 0
    return max([source.sampled_rows, *map(_rows_to_sample, source.inputs(view.rows, view.fields))])
