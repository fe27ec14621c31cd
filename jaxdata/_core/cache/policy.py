"""Decoding once: the automatic cache of file sources, and `Dataset.cache`."""

import functools
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata._core.cache.folder import cache_root, ensure_stores, open_store, scratch_folder
from jaxdata._core.cache.store import VERSION, Store, StoreWriter
from jaxdata._core.errors import DataError, log
from jaxdata._core.fields import PICTURES, Batch, is_dense
from jaxdata._core.fingerprint import batch_digest, digest, evenly_spaced, spec_digest
from jaxdata._core.progress import Progress
from jaxdata._core.source import (
    ANY_SHAPE,
    STRICT,
    Decoding,
    Rows,
    Source,
    Warmth,
    as_indices,
    pick,
)
from jaxdata._core.view import View

AUTO_BYTES = 1 << 30
# Raise this when a decoder's results change, so that automatic caches are built anew.
_DECODERS = 1


def _fill(view: View, parts: dict[Path, Sequence[str]], title: str) -> None:
    """Write fields of a view to stores, in one pass."""
    writers = [StoreWriter(to, {n: view.spec[n] for n in names}) for to, names in parts.items()]
    with Progress(f"Caching {title}", len(view.rows)) as progress:
        for batch in view.chunks():
            for writer in writers:
                writer.append(batch)
            progress.advance(len(batch[view.fields[0]]))
    for writer, names in zip(writers, parts.values(), strict=True):
        writer.finish(f"{title}: {', '.join(names)}")


def _warn_unwritable(error: OSError) -> None:
    warnings.warn(
        f"Can't write the cache in {cache_root()} ({error}); reading goes on without it. "
        "Set JAXDATA_CACHE_DIR to a writable folder with room.",
        stacklevel=2,
    )


class Cached(Source):
    """A view whose fields are read from stores where it has them."""

    def __init__(self, view: View, stores: dict[str, Store]) -> None:
        self._view, self._stores = view, stores
        self.spec = view.spec
        inner = view.source
        self.file_versions, self.cacheable, self.remote = (
            inner.file_versions,
            inner.cacheable,
            inner.remote,
        )
        self.preferred_read_rows = inner.preferred_read_rows

    def __len__(self) -> int:
        return len(self._view.rows)

    def identify(self, rows: Rows) -> tuple[str, Rows]:
        return self._view.source.identify(pick(self._view.rows, rows))

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        stores = dict(self._stores)
        if not decoding.decode_images and self.cacheable:
            stores = {n: store for n, store in stores.items() if self.spec[n].kind not in PICTURES}
        batch = {}
        if rest := tuple(name for name in fields if name not in stores):
            batch = View(self._view.source, self._view.rows, rest).read(rows, decoding)
        return {
            name: batch[name] if name in batch else stores[name].read(rows, [name])[name]
            for name in fields
        }

    def is_decoded(self, fields: Sequence[str]) -> bool:
        return all(name in self._stores for name in fields)

    def arrays(self, fields: Sequence[str]) -> Batch | None:
        if not self.is_decoded(fields) or not all(is_dense(self.spec[name]) for name in fields):
            return None
        return {name: self._stores[name].dense[name] for name in fields}

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        return self._view.source.prefetch(as_indices(pick(self._view.rows, rows)), fields)

    def check_batchable(self, fields: Sequence[str]) -> None:
        self._view.source.check_batchable(fields)

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return self._view.source.origins(pick(self._view.rows, rows))

    def locate(self, row: int) -> str:
        return self._view.locate(row)


class AutoCached(Cached):
    """A file source that caches each field when it is first read in bulk."""

    def __init__(self, source: Source, options: Any, always: bool, title: str) -> None:
        super().__init__(View(source, range(len(source)), tuple(source.spec)), {})
        self._options, self._always, self._title = options, always, title
        self._lock = threading.Lock()
        self._declined: set[tuple[str, ...]] = set()

    @functools.cached_property
    def _key(self) -> str:
        return digest(VERSION, _DECODERS, self.file_versions, self._options)

    def _folder(self, name: str) -> Path:
        return cache_root() / f"columns-{digest(self._key, spec_digest({name: self.spec[name]}))}"

    def warm(self, fields: Sequence[str], warmth: Warmth) -> None:
        with self._lock:
            if self.is_decoded(fields) or tuple(fields) in self._declined:
                return
            try:
                for name in fields:
                    if name not in self._stores and (store := open_store(self._folder(name))):
                        self._stores[name] = store
                if not self.is_decoded(fields) and (warmth != "never" or self._always):
                    self._build(fields)
                    self._declined.add(tuple(fields))
            except OSError as error:
                if not _is_local_fault(error):
                    raise
                self._declined.add(tuple(fields))
                _warn_unwritable(error)
            except DataError as error:
                if warmth == "all":
                    raise
                self._declined.add(tuple(fields))
                log.warning("Reading %s without a cache: %s", self._title, error)

    def _build(self, fields: Sequence[str]) -> None:
        source, rows = self._view.source, self._view.rows
        if (
            not self._always
            and View(source, rows, tuple(fields)).row_size() * len(rows) > AUTO_BYTES
        ):
            return
        missing = [name for name in fields if name not in self._stores]
        # Each store holds a lock, and so a file descriptor, while it is built.
        for start in range(0, len(missing), 64):
            self._build_together(missing[start : start + 64])

    def _build_together(self, fields: list[str]) -> None:
        names = {self._folder(name): name for name in fields}

        def build(partials: list[Path]) -> None:
            parts: dict[Path, Sequence[str]] = {p: [names[p.with_suffix("")]] for p in partials}
            needed = tuple(name for (name,) in parts.values())
            _fill(View(self._view.source, self._view.rows, needed), parts, self._title)

        self._stores.update(zip(fields, ensure_stores(list(names), build), strict=True))


def _is_local_fault(error: OSError) -> bool:
    """Faults of remote storage are OSErrors too, but have no errno."""
    return error.errno is not None


def cache_view(view: View, path: Path | None, title: str) -> View:
    """A view of the same rows, decoded. See `Dataset.cache`."""
    source = view.source
    if path is None:
        view.source.warm(view.fields, "never")
        if source.is_decoded(view.fields):
            return view
        root = cache_root() if source.cacheable else scratch_folder()
        key = digest(VERSION, _DECODERS, source.file_versions, view.fingerprint())
    else:
        root, key = (
            path,
            digest(
                view.fingerprint(), [file_version[1:3] for file_version in source.file_versions]
            ),
        )
    # A function can't be hashed, but a few of its results can.
    key = digest(key, batch_digest(view.read(evenly_spaced(len(view.rows), 4), ANY_SHAPE)))
    try:
        (store,) = ensure_stores(
            [root / f"columns-{key}"], lambda to: _fill(view, {to[0]: view.fields}, title)
        )
    except OSError as error:
        if path is not None or not _is_local_fault(error):
            raise
        _warn_unwritable(error)
        return view
    return View(Cached(view, dict.fromkeys(view.fields, store)), range(len(store)), view.fields)
