"""Sources that read from stores in place of decoding."""

import hashlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata._core.cache.build import build_stores
from jaxdata._core.cache.folder import cache_root, ensure_stores, open_store
from jaxdata._core.cache.store import VERSION, Store
from jaxdata._core.fields import PICTURES, Batch, Spec
from jaxdata._core.fingerprint import digest, spec_digest
from jaxdata._core.rows import Rows, as_indices, pick, search
from jaxdata._core.source import STRICT, Column, Decoding, Source
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper

# Raise this when a decoder's results change, so that the shared cache is built anew.
DECODERS = 3
# Each store holds a lock, and so a file descriptor, while it is built. More fields share a store.
_MAX_STORES = 64


class Cached(Wrapper):
    """A view that is read from stores where they have its rows and fields.

    Attributes:
        parts: For each field, the stores that hold it, and the rows of each: distinct and
            ascending, or None for all.
    """

    def __init__(self, view: View, store: Store | None = None) -> None:
        super().__init__(view)
        self.parts: dict[str, dict[Store, Rows | None]] = {name: {} for name in view.fields}
        self.stored = "" if store is None else store.fingerprint
        self._add(store, range(len(self)))

    def _add(self, store: Store | None, rows: Rows) -> None:
        if store is None:
            return
        for name in store.spec:
            if len(rows) == len(self):
                self.parts[name] = {store: None}
            else:  # a new dict, since other threads may be reading
                self.parts[name] = self.parts[name] | {store: rows}

    def __getstate__(self) -> dict[str, Any]:
        if self.cacheable or self.episode_starts(range(min(len(self), 1))) is not None:
            return vars(self)
        # The arrays and functions that the stores were made from need not travel.
        source, rows = self.original(range(len(self)))
        view = View(_Placeholder(source, self.spec), rows, self.view.fields)
        return vars(self) | {"view": view, "views": [view]}

    def _find(self, rows: Rows, field: str) -> tuple[Store, Any] | None:
        """A store that has this field of these rows, and where it has them."""
        for store, held in self.parts[field].items():
            if held is None:
                return store, rows
            if not isinstance(rows, range) or len(rows) <= len(held):
                positions, present = search(held, as_indices(rows))
                if present.all():
                    return store, positions
        return None

    def _ask(
        self, method: str, rows: np.ndarray, fields: Sequence[str], *args: Any, skip: tuple = ()
    ) -> Batch:
        """Call a method of each field's store, and of the source for the fields that have none.

        Fields of the kinds in `skip` come from the source in any case.
        """
        batch: Batch = {}
        for name in fields:
            found = self.spec[name].kind not in skip and self._find(rows, name)
            if found:
                batch |= getattr(found[0], method)(found[1], [name], *args)
        if len(batch) == len(fields):
            return batch
        batch |= getattr(super(), method)(rows, [n for n in fields if n not in batch], *args)
        return {name: batch[name] for name in fields}

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        encoded = self.cacheable and not decoding.decode_images
        return self._ask("read", rows, fields, decoding, skip=PICTURES if encoded else ())

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        return self._ask("lengths", rows, fields)

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        return self._ask("read_spans", rows, fields, starts, stops)

    def original(self, rows: Rows) -> tuple[Source, Rows]:
        return self.view.source.original(pick(self.view.rows, rows))

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return all(self._find(rows, name) for name in fields)

    def column(self, rows: Rows, field: str) -> Column | None:
        found = self._find(rows, field)
        return found[0].column(found[1], field) if found else None


class _Placeholder(Source):
    """Stands for a source that was not pickled, under its fingerprint."""

    def __init__(self, source: Source, spec: Spec) -> None:
        from jaxdata._core.stream.phases.lineage import origin  # which imports this module

        self.spec, self.fingerprint, self.checksums = spec, source.fingerprint, source.checksums
        #: By this, `Stream.then` knows the dataset.
        self.origin = getattr(source, "origin", None) or origin(View.of(source))


class AutoCached(Cached):
    """A file source with a store for each field in the shared cache. `policy` says when.

    Attributes:
        always: Whether the user asked for a cache at any size.
        title: What to call it.
        lock: Held while stores are opened or built.
    """

    def __init__(self, source: Source, options: Any, always: bool, title: str) -> None:
        super().__init__(View.of(source))
        self._options, self.always, self.title = options, always, title
        self.lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        held = {store.folder: rows for part in self.parts.values() for store, rows in part.items()}
        return vars(self) | {"parts": held, "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, parts={name: {} for name in state["spec"]}, lock=threading.Lock())
        for folder, rows in state["parts"].items():
            self._add(open_store(folder), range(len(self)) if rows is None else rows)

    def _folders(self, rows: Rows, fields: Sequence[str]) -> dict[Path, Sequence[str]]:
        """The stores that these rows and fields still need, and the fields of each."""
        missing = [name for name in fields if not self._find(rows, name)]
        groups = [[name] for name in missing] if len(missing) <= _MAX_STORES else [[*fields]]
        keys = digest(VERSION, DECODERS, self.file_versions, self._options), rows_key(rows)
        return {
            cache_root()
            / f"columns-{digest(*keys, spec_digest(self.view.select(group).spec))}": group
            for group in groups
        }

    def open_cache(self, rows: Rows, fields: Sequence[str]) -> None:
        """Use the stores that exist of exactly these distinct, ascending rows."""
        for folder in self._folders(rows, fields):
            self._add(open_store(folder), rows)

    def build_cache(self, view: View) -> None:
        """Decode distinct, ascending rows of the uncached source into stores, and use them."""
        rows, folders = view.rows, self._folders(view.rows, view.fields)
        title = self.title if len(rows) == len(self) else f"{self.title} ({len(rows):,} rows)"

        def build(partials: list[Path]) -> None:
            build_stores(view, {each: folders[each.with_suffix("")] for each in partials}, title)

        for store in ensure_stores(list(folders), build):
            self._add(store, rows)


def rows_key(rows: Rows) -> str:
    """A name for exactly these rows."""
    return repr(rows) if isinstance(rows, range) else hashlib.sha256(rows.tobytes()).hexdigest()
