"""Sources that read from stores in place of decoding."""

import functools
import hashlib
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdata._core.cache.folder import cache_root, ensure_stores, open_store
from jaxdata._core.cache.store import VERSION, Store, StoreWriter
from jaxdata._core.fields import PICTURES, Batch, Spec
from jaxdata._core.fingerprint import digest, spec_digest
from jaxdata._core.progress import Progress
from jaxdata._core.rows import Rows, pick, positions_in
from jaxdata._core.source import STRICT, Column, Decoding, Source
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper

# Raise this when a decoder's results change, so that the shared cache is built anew.
DECODERS = 2
# Each store holds a lock, and so a file descriptor, while it is built. More fields share a store.
_MAX_STORES = 64


def fill(view: View, stores: Mapping[Path, Sequence[str]], title: str) -> None:
    """Write fields of a view to stores, in one pass."""
    spec = view.spec
    writers = [
        StoreWriter(folder, {name: spec[name] for name in names}, identified=False)
        for folder, names in stores.items()
    ]
    with Progress(f"Caching {title}", len(view.rows)) as progress:
        for batch in view.chunks():
            for writer in writers:
                writer.append(batch)
            progress.advance(len(batch[view.fields[0]]))
    for writer, names in zip(writers, stores.values(), strict=True):
        writer.finish(f"{title}: {', '.join(names[:_MAX_STORES])}")


class Part(NamedTuple):
    """A store, and the rows that it holds: distinct and ascending, or None for all."""

    store: Store
    rows: Rows | None = None


class Cached(Wrapper):
    """A view that is read from stores where they have its rows and fields."""

    def __init__(self, view: View, parts: dict[str, list[Part]]) -> None:
        super().__init__(view)
        self._parts = parts

    def __getstate__(self) -> dict[str, Any]:
        if self.cacheable or self.episode_starts(range(min(len(self), 1))) is not None:
            return vars(self)
        # The arrays and functions that the stores were made from need not travel.
        source, rows = self.original(range(len(self)))
        return vars(self) | {"view": View(_Absent(source, self.spec), rows, self.view.fields)}

    def _find(self, rows: Rows, field: str) -> tuple[Store, Any] | None:
        """A store that has this field of these rows, and where it has them."""
        for store, held in self._parts.get(field, ()):
            if (positions := rows if held is None else positions_in(held, rows)) is not None:
                return store, positions
        return None

    def stores(self) -> list[Store]:
        """The stores in use, by field."""
        return [part.store for parts in self._parts.values() for part in parts]

    def original(self, rows: Rows) -> tuple[Source, Rows]:
        return self.view.source.original(pick(self.view.rows, rows))

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        from_files = PICTURES if self.cacheable and not decoding.decode_images else ()
        batch: Batch = {}
        for name in fields:
            if self.spec[name].kind not in from_files and (found := self._find(rows, name)):
                batch |= found[0].read(found[1], [name], decoding)
        if len(batch) == len(fields):
            return batch
        batch |= super().read(rows, [name for name in fields if name not in batch], decoding)
        return {name: batch[name] for name in fields}

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return all(self._find(rows, name) for name in fields)

    def column(self, rows: Rows, field: str) -> Column | None:
        found = self._find(rows, field)
        return found[0].column(found[1], field) if found else None

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        if not all(found := [self._find(rows, name) for name in fields]):
            return super().lengths(rows, fields)
        pairs = zip(fields, filter(None, found), strict=True)
        return {name: store.lengths(at, [name])[name] for name, (store, at) in pairs}

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        if not all(found := [self._find(rows, name) for name in fields]):
            return super().read_spans(rows, fields, starts, stops)
        pairs = zip(fields, filter(None, found), strict=True)
        return {n: store.read_spans(at, [n], starts, stops)[n] for n, (store, at) in pairs}


class _Absent(Source):
    """Stands for a source that stayed behind, under its fingerprint."""

    def __init__(self, source: Source, spec: Spec) -> None:
        self.spec, self._length = spec, len(source)
        self.fingerprint, self.checksums = source.fingerprint, source.checksums

    def __len__(self) -> int:
        return self._length


class AutoCached(Cached):
    """A file source with a store for each field in the shared cache. `policy` says when.

    Attributes:
        always: Whether the user asked for a cache at any size.
        title: What to call it.
        lock: Held while stores are opened or built.
        tried: The (rows, fields) for which a build was considered.
    """

    def __init__(self, source: Source, options: Any, always: bool, title: str) -> None:
        super().__init__(View.of(source), {})
        self._options, self.always, self.title = options, always, title
        self.lock = threading.Lock()
        self.tried: set[tuple[str, tuple[str, ...]]] = set()

    def __getstate__(self) -> dict[str, Any]:
        held = {part.store.folder: part.rows for parts in self._parts.values() for part in parts}
        return vars(self) | {"_parts": held, "lock": None, "tried": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _parts={}, lock=threading.Lock())
        for folder, rows in state["_parts"].items():
            self._add(range(len(self)) if rows is None else rows, open_store(folder))

    @functools.cached_property
    def _key(self) -> str:
        return digest(VERSION, DECODERS, self.file_versions, self._options)

    def _folders(self, rows: Rows, fields: Sequence[str]) -> dict[Path, Sequence[str]]:
        """The stores that these rows and fields still need, and the fields of each."""
        missing = [name for name in fields if not self._find(rows, name)]
        groups = [[name] for name in missing] if len(missing) <= _MAX_STORES else [list(fields)]
        root, key = cache_root(), rows_key(rows)
        digests = [spec_digest({name: self.spec[name] for name in group}) for group in groups]
        names = [f"columns-{digest(self._key, key, each)}" for each in digests]
        return {root / name: group for name, group in zip(names, groups, strict=True)}

    def _add(self, rows: Rows, store: Store | None) -> None:
        if store is None:
            return
        for name in store.spec:
            others = self._parts.get(name, []) * (len(rows) < len(self))
            self._parts[name] = [*others, Part(store, rows if len(rows) < len(self) else None)]

    def count_parts(self, fields: Sequence[str]) -> int:
        """The most stores that any of these fields is in."""
        return max(len(self._parts.get(name, ())) for name in fields)

    def open_cache(self, rows: Rows, fields: Sequence[str]) -> None:
        """Use the stores that exist of exactly these distinct, ascending rows."""
        for folder in self._folders(rows, fields):
            self._add(rows, open_store(folder))

    def build_cache(self, rows: Rows, fields: Sequence[str]) -> None:
        """Decode these distinct, ascending rows into stores, and use them."""
        names = self._folders(rows, fields)
        title = self.title if len(rows) == len(self) else f"{self.title} ({len(rows):,} rows)"

        def build(partials: list[Path]) -> None:
            stores = {partial: names[partial.with_suffix("")] for partial in partials}
            fill(
                self.view.take(rows, [n for group in stores.values() for n in group]), stores, title
            )

        for store in ensure_stores(list(names), build):
            self._add(rows, store)


def rows_key(rows: Rows) -> str:
    """A name for exactly these rows."""
    return repr(rows) if isinstance(rows, range) else hashlib.sha256(rows.tobytes()).hexdigest()
