"""Sources made of other sources: mapped, padded and concatenated."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, listing, user_fault, whole_number
from jaxdata._core.fields import (
    Batch,
    Example,
    Field,
    Spec,
    check_fields,
    collate,
    examples,
    fits,
    flatten,
    fresh,
    objects,
    widest,
)
from jaxdata._core.fingerprint import digest, evenly_spaced
from jaxdata._core.source import (
    ANY_SHAPE,
    STRICT,
    Decoding,
    Rows,
    Source,
    Warmth,
    as_indices,
    conform_column,
    grouped,
    pick,
)
from jaxdata._core.view import View


class Derived(Source):
    """A source whose row i comes from row i of a view."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.file_versions, self.remote = view.source.file_versions, view.source.remote
        self.share = view.share

    def __len__(self) -> int:
        return len(self.view.rows)

    def inputs(self, fields: Sequence[str]) -> View:
        """What must be read to make these fields."""
        return self.view

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.view.fingerprint()

    def warm(self, fields: Sequence[str], warmth: Warmth) -> None:
        view = self.inputs(fields)
        view.source.warm(view.fields, "never" if warmth == "never" else "try")

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        view = self.inputs(fields)
        return view.source.prefetch(as_indices(pick(view.rows, rows)), view.fields)

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return self.view.source.origins(pick(self.view.rows, rows))

    def locate(self, row: int) -> str:
        return self.view.locate(row)


class Mapped(Derived):
    """A function applied to each example as it is read."""

    def __init__(self, view: View, function: Callable[[Example], Example], spec: Spec) -> None:
        super().__init__(view)
        if not callable(function):
            raise TypeError(f"map needs a function of one example, got {function!r}.")
        if not len(view.rows):
            raise ValueError(
                "Can't map an empty dataset: there is no example to learn fields from."
            )
        self._function = function
        # The function may name fields that it passes on as they are, which need not wait for it.
        self._touched: tuple[str, ...] | None = getattr(function, "touches", None)
        rows = evenly_spaced(len(self), 1 if self.remote else 4)
        before = examples(view.read(rows, ANY_SHAPE))
        after = [self._apply(example, row) for example, row in zip(before, rows, strict=True)]
        check_fields(spec or after[0], after[0])
        self.spec = {name: spec.get(name) or self._infer(name, before, after) for name in after[0]}

    def _infer(self, name: str, before: list[Example], after: list[Example]) -> Field:
        values = [example[name] for example in after if name in example]
        for old_name, old in self.view.spec.items():
            # Class names, and lengths that vary, follow a value that is passed on or renamed.
            if all(b[old_name] is a.get(name) for b, a in zip(before, after, strict=True)):
                return old
        try:
            field = widest(values)
        except TypeError as error:
            raise TypeError(f"map's field {name!r}: {error}.") from None
        old = self.view.spec.get(name, field)
        if old.kind in ("image", "mask", "video", "audio") and len(old.shape) == len(field.shape):
            return dataclasses.replace(old, shape=field.shape, dtype=field.dtype)
        return field

    def _apply(self, example: Example, row: int) -> Example:
        try:
            result = self._function(dict(example))
        except Exception as error:
            user_fault(error, f"While mapping {self.locate(row)}.")
            raise
        if not isinstance(result, Mapping) or not result:
            raise TypeError(f"map's function must return a dict of fields, got {result!r:.80}.")
        # The function may reuse a buffer, or hand out part of a table of its own.
        given = {id(value) for value in example.values()}
        return {name: v if id(v) in given else fresh(v) for name, v in flatten(result).items()}

    def _skips(self, fields: Sequence[str]) -> bool:
        return self._touched is not None and not set(fields) & set(self._touched)

    def inputs(self, fields: Sequence[str]) -> View:
        skips = self._skips(fields)
        return dataclasses.replace(self.view, fields=tuple(fields)) if skips else self.view

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        if self._skips(fields):
            return self.inputs(fields).read(rows, decoding)
        results: list[Example] = []
        for start in range(0, len(rows), 32):
            part = rows[start : start + 32]
            results += map(self._apply, examples(self.view.read(part, ANY_SHAPE)), part)
        for row, result in zip(rows, results, strict=True):
            if result.keys() != self.spec.keys():
                raise DataError(
                    f"{self.locate(row)}: map gave the fields {listing(result)}, but "
                    f"{listing(self.spec)} for the first row. Return the same fields for each."
                )
        return {name: self._column(name, results, rows) for name in fields}

    def _column(self, name: str, results: list[Example], rows: np.ndarray) -> np.ndarray:
        return conform_column(
            [result[name] for result in results],
            self.spec[name],
            lambda i: f"{self.locate(rows[i])}, field {name!r} after map",
            "If it varies, declare it: map(fn, spec={name: Field((None,), dtype)}).",
        )


class Padded(Derived):
    """Variable-length fields brought to a fixed length, beside their true lengths."""

    def __init__(self, view: View, lengths: Mapping[str, Any], truncate: bool) -> None:
        super().__init__(view)
        if not isinstance(lengths, Mapping):
            raise TypeError(f"pad needs a mapping such as {{'tokens': 128}}, got {lengths!r}.")
        self.cacheable, self._truncate = view.source.cacheable, truncate
        spec = dict(view.spec)
        self._padded: dict[str, str] = {}  # each new field, and the field it is made from
        for group, length in lengths.items():
            for name in check_fields([group], view.spec):
                spec[name], spec[f"{name}_length"] = self._fields(name, length)
                self._padded |= {name: name, f"{name}_length": name}
        self.spec = spec

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.view.fingerprint(), bool(self._truncate))

    def _fields(self, name: str, length: Any) -> tuple[Field, Field]:
        field = self.view.spec[name]
        sizes = list(length) if isinstance(length, Sequence) else [length]
        free = field.shape.count(None)
        if not free or len(sizes) != free:
            raise ValueError(
                f"{name!r} is {field}, with {free} lengths that vary; pad got {len(sizes)}. "
                "Give one length for each."
            )
        if f"{name}_length" in self.view.spec:
            raise ValueError(f"pad would overwrite the field '{name}_length'; drop it with select.")
        shape = [whole_number("length", sizes.pop(0)) if n is None else n for n in field.shape]
        counts = Field(() if free == 1 else (free,), np.int64)
        return dataclasses.replace(field, shape=tuple(shape)), counts

    def inputs(self, fields: Sequence[str]) -> View:
        needed = dict.fromkeys(self._padded.get(name, name) for name in fields)
        return dataclasses.replace(self.view, fields=tuple(needed))

    def check_batchable(self, fields: Sequence[str]) -> None:
        self.view.source.check_batchable([name for name in fields if name not in self._padded])

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        batch = self.inputs(fields).read(
            rows, ANY_SHAPE if not decoding.decode_images else decoding
        )
        for name in [name for name in batch if name in self._padded]:
            batch[name], batch[f"{name}_length"] = self._pad(name, batch[name], rows)
        return {name: batch[name] for name in fields}

    def _pad(self, name: str, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        field = self.spec[name]
        shape: Any = field.shape
        # -1 is "no label", where 0 would be a real class.
        fill = {"text": "", "bytes": b"", "label": -1}.get(field.kind, 0)
        column = np.full((len(rows), *shape), fill, field.dtype)
        extents = np.zeros((len(rows), len(shape)), np.int64)
        for i, value in enumerate(values):
            _place(value, column[i], extents[i])
            if not self._truncate and (extents[i] > shape).any():
                raise DataError(
                    f"{self.locate(rows[i])}: {name!r} has shape {tuple(extents[i].tolist())}, "
                    f"more than {shape}. Pad to a greater length, or pass truncate=True."
                )
        free = [axis for axis, n in enumerate(self.view.spec[name].shape) if n is None]
        lengths = np.minimum(extents, shape)[:, free]
        return column, lengths[:, 0].copy() if len(free) == 1 else lengths


def _place(value: np.ndarray, out: np.ndarray, extent: np.ndarray) -> None:
    """Copy what fits of a value, nested or not, and raise `extent` to its size."""
    if value.ndim < out.ndim:
        extent[0] = max(extent[0], len(value))
        for item, target in zip(value, out, strict=False):
            _place(item, target, extent[1:])
    else:
        np.maximum(extent, value.shape, out=extent)
        corner = tuple(slice(min(pair)) for pair in zip(value.shape, out.shape, strict=True))
        out[corner] = value[corner]


class Joined(Source):
    """Views with the same fields, laid end to end."""

    def __init__(self, views: Sequence[View]) -> None:
        self._views = views
        self._starts = np.cumsum([0, *(len(view.rows) for view in views)])
        self.spec = views[0].spec
        self.file_versions = [
            file_version for view in views for file_version in view.source.file_versions
        ]
        self.cacheable = all(view.source.cacheable for view in views)
        self.remote = any(view.source.remote for view in views)
        self.preferred_read_rows = min(view.source.preferred_read_rows for view in views)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest([view.fingerprint() for view in self._views])

    def _parts(self, rows: np.ndarray) -> list[tuple[Source, np.ndarray, np.ndarray]]:
        """For each view touched: its source, that source's rows, and their places in `rows`."""
        parts = []
        for part, where in grouped(np.searchsorted(self._starts, rows, "right") - 1):
            view = self._views[part]
            inner = as_indices(pick(view.rows, rows[where] - self._starts[part]))
            parts.append((view.source, inner, where))
        return parts

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        parts = self._parts(rows)
        if not parts:
            return {name: collate([], self.spec[name]) for name in fields}
        batches = [source.read(inner, fields, decoding) for source, inner, _ in parts]
        order = np.argsort(np.concatenate([where for _, _, where in parts]))
        batch = {}
        for name in fields:
            columns = [part[name] for part in batches]
            if not all(fits(c.shape, (None, *columns[0].shape[1:])) for c in columns):
                columns = [objects(list(column)) for column in columns]
            batch[name] = np.concatenate(columns).take(order, 0)
        return batch

    def is_decoded(self, fields: Sequence[str]) -> bool:
        return all(view.source.is_decoded(fields) for view in self._views)

    def warm(self, fields: Sequence[str], warmth: Warmth) -> None:
        for view in self._views:
            whole = len(view.rows) == len(view.source)
            view.source.warm(fields, "try" if warmth == "all" and not whole else warmth)

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        return [source.prefetch(inner, fields) for source, inner, _ in self._parts(rows)]

    def check_batchable(self, fields: Sequence[str]) -> None:
        for view in self._views:
            view.source.check_batchable(fields)

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        if isinstance(rows, range) and rows == range(len(self)):
            return [origin for view in self._views for origin in view.source.origins(view.rows)]
        parts = self._parts(as_indices(rows))
        return [origin for source, inner, _ in parts for origin in source.origins(inner)]

    def locate(self, row: int) -> str:
        source, inner, _ = self._parts(np.array([row]))[0]
        return source.locate(int(inner[0]))


def concatenate(views: Sequence[View]) -> View:
    """One view of several. Parts of one source stay on it, and so keep its fast paths."""
    first = views[0]
    if len(views) == 1:
        return first
    length = sum(len(view.rows) for view in views)
    if all(view.source is first.source for view in views) and length <= 1 << 26:
        rows = np.concatenate([as_indices(view.rows) for view in views])
        return View(first.source, rows, first.fields)
    return View(Joined(views), range(length), first.fields)
