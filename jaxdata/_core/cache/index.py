"""Arrays that take a pass over the data to work out, such as offsets and packing plans."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxdata._core.cache.cached import DECODERS, Cached, rows_key
from jaxdata._core.cache.folder import cache_root, ensure_stores, warn_unwritable
from jaxdata._core.cache.policy import prepare
from jaxdata._core.cache.store import VERSION, Store, StoreWriter
from jaxdata._core.errors import CacheWriteError
from jaxdata._core.fields import Batch, Field
from jaxdata._core.fingerprint import digest
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper


class Index:
    """Named numeric arrays, computed once and then mapped from the shared cache.

    Args:
        key: JSON that decides the arrays exactly; with None they are computed now, and not kept.
        compute: Makes them.
        title: What `jaxdata cache list` calls them.
    """

    def __init__(self, key: Any, compute: Callable[[], Batch], title: str) -> None:
        compute = functools.cache(compute)

        def build(folders: list[Path]) -> None:
            spec = {name: Field(array.shape, array.dtype) for name, array in compute().items()}
            writer = StoreWriter(folders[0], spec)
            writer.append({name: array[None] for name, array in compute().items()})
            writer.finish(title)

        try:
            folder = cache_root() / f"columns-{digest(VERSION, 'index', key)}"
            self._held = compute() if key is None else ensure_stores([folder], build)[0]
        except CacheWriteError as error:
            warn_unwritable(error)
            self._held = compute()

    @property
    def arrays(self) -> Batch:
        """The arrays, read-only. They pickle by reference when they are kept."""
        return self._held.only_row() if isinstance(self._held, Store) else self._held


def view_index(view: View, settings: list[Any], compute: Callable[[], Batch], title: str) -> Index:
    """An index that a view's values and some settings decide, kept if the view has a key."""
    key = content_key(view)
    return Index(key and [key, *settings], compute, title)


def content_key(view: View) -> str | None:
    """A key that changes whenever a view's values do, if there is one that takes no pass."""
    source, own = view.source, [rows_key(view.rows), view.fields]
    if source.cacheable:
        return digest(DECODERS, source.file_versions, view.fingerprint(), own)
    if isinstance(source, Store | Cached):
        stores = [source] if isinstance(source, Store) else itertools.chain(*source.parts.values())
        return digest([store.fingerprint for store in stores], own)
    if isinstance(source, Wrapper) and not source.changes_any(view.fields):
        keys = [content_key(inner) for inner in source.inputs(view.rows, view.fields)]
        return None if None in keys else digest(keys, view.fingerprint(), own)
    return None


def cached_lengths(view: View) -> Batch:
    """The lengths of a view's values, from a pass that leaves a cache for the reads to come."""
    prepare(view, "pass", strict=False)
    return view.lengths()
