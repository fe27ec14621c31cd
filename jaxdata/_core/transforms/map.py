"""`Dataset.map`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, call_user
from jaxdata._core.fields import (
    Batch,
    Example,
    Field,
    Spec,
    check_fields,
    check_spec,
    collate,
    deep_copy,
    examples,
    is_flat,
    join,
    row_type,
)
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.results import check_same_fields, checked_column, collate_results, infer_field
from jaxdata._core.rows import in_pieces
from jaxdata._core.source import ANY_SHAPE, STRICT, Decoding
from jaxdata._core.transforms.builtin import BuiltinTransform, traits
from jaxdata._core.transforms.checks import returned_fields
from jaxdata._core.transforms.drop_damaged import check_rows
from jaxdata._core.view import View
from jaxdata._core.workers.pickling import Cloudpickled
from jaxdata._core.wrapper import Wrapper

_ADVICE = "If it varies, declare it: map(fn, spec={name: Field((None,), dtype)})."
_MAX_TRIED_ROWS = 64
# Rows that are decoded at once for a function of one example, which may make them much smaller.
_DECODED_ROWS = 32
# Ragged results mostly come as lists, which take 20 times the room of the arrays they become.
_MAX_RAGGED_ROWS = 1000


class Mapped(Wrapper):
    """A function applied to each example as it is read."""

    sampled_rows = 32
    batched = False
    known_by = "_function"

    def __init__(self, view: View, function: Callable[[Any], Any], spec: Spec) -> None:
        super().__init__(view)
        if not callable(function):
            raise TypeError(f"map needs a function of one example, got {function!r}.")
        view.require_rows("map")
        if isinstance(function, BuiltinTransform):
            function = function.for_spec(view.spec)
        self._function, self.cacheable, self.preferred_read_rows = function, False, 1
        self.maps += 1
        known = traits(function)
        #: The only fields that the function changes, if known, and those that it treats as masks.
        self._touched, self.nearest = known.touches, known.nearest
        self._decoding = ANY_SHAPE._replace(borrowed=known.borrows)
        spec = check_spec(spec)
        self.spec = {**view.spec, **spec}  # until the results are known
        results, passed = self._try()
        check_fields(spec or results[0], results[0])
        # Class names, and lengths that vary, follow a value that is passed on or renamed.
        found = {
            name: spec.get(name) or passed.get(name) or self._infer(name, results)
            for name in results[0]
        }
        self.spec = {**known.result_spec(found), **{n: spec[n] for n in spec if n in found}}
        #: The results that may be a label in another dtype.
        self._unnamed = [n for n, f in found.items() if not (f.shape or f.names or n in spec)]

    def _try(self) -> tuple[list[Example], Spec]:
        """The results for a few rows, and the fields that they pass on."""
        rows, batch = self._sample(1 if self.remote else 4, self._decoding)
        before = examples(batch)
        after = [*map(self._apply, before, rows)]
        return after, _passed_on(before, after, self.view.spec)

    def _sample(self, count: int, decoding: Decoding) -> tuple[np.ndarray, Batch]:
        """Evenly spaced rows. Others stand in for damaged ones, which `drop_damaged` may drop."""
        rows = evenly_spaced(len(self), count)
        try:
            return rows, self.view.read(rows, decoding)
        except DataError:
            candidates = np.union1d(rows, evenly_spaced(len(self), _MAX_TRIED_ROWS))
            readable = candidates[check_rows(self.view.take(candidates)).readable]
            if not len(readable):
                raise
        rows = readable[evenly_spaced(len(readable), count)]
        return rows, self.view.read(rows, decoding)

    def _infer(self, name: str, results: list[Example]) -> Field:
        field = infer_field(results, name, "map")
        old = self.view.spec.get(name, field)
        if old.kind in ("image", "mask", "video", "audio") and len(old.shape) == len(field.shape):
            return dataclasses.replace(old, shape=field.shape, dtype=field.dtype)
        return field

    def _call(self, given: dict[str, Any], where: Callable[[], object]) -> dict[str, Any]:
        result = call_user(lambda: f"mapping {where()}", self._function, row_type(given)(given))
        return returned_fields(result, "map's function", self.spec)

    def _apply(self, example: Example, row: int) -> Example:
        result = self._call(example, lambda: self.locate(row))
        # The function may reuse a buffer, or hand out part of a table of its own.
        given = {id(value) for value in example.values()}
        return {
            name: v if id(v) in given else deep_copy(v, self.spec.get(name))
            for name, v in result.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": Cloudpickled(self._function)}

    def changes(self, field: str) -> bool:
        return self._touched is None or field in self._touched

    def input_fields(self, fields: Sequence[str]) -> Sequence[str]:
        return self.view.fields if self.changes_any(fields) else fields

    @functools.cached_property
    def cast_labels(self) -> dict:  # type: ignore[override]
        """The class names of the results that equal a label, whichever class it is given.

        They stay out of the spec, which decides fingerprints and what can be joined.
        """
        found: dict = {}
        for label, field in self.view.spec.items():
            names, equal = field.names or self.view.source.cast_labels.get(label), self._unnamed
            if names and equal and not field.shape:
                _, row = self._sample(1, self._decoding)
                # The function may refuse a row whose label is not its own.
                with contextlib.suppress(Exception):
                    for i in range(len(names)):
                        given = row | {label: np.array([i])}
                        result = self._call(given if self.batched else examples(given)[0], str)
                        equal = [name for name in equal if result[name] in (i, [i])]
                        if not equal:
                            break
                    found |= dict.fromkeys(equal, names)
        return found

    def check_batchable(self, fields: Sequence[str]) -> None:
        """Every result is held to the spec as it is read."""

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        if not self.changes_any(fields):
            return super().read(rows, fields, decoding)
        results: list[Example] = []
        for part in in_pieces(rows, _DECODED_ROWS):
            results += map(self._apply, examples(self.view.read(part, self._decoding)), part)
        return collate_results(results, self.spec, fields, self.locator(rows), "map", _ADVICE)


class BatchMapped(Mapped):
    """A function applied to the rows of each read at once."""

    sampled_rows = 256
    batched = True

    def _try(self) -> tuple[list[Example], Spec]:
        self.view.source.check_batchable(self.view.fields)
        rows, before = self._sample(4 if self.remote else 32, STRICT)
        after = self._apply_to_batch(before, rows)
        return examples(after), _passed_on([before], [after], self.view.spec)

    def _apply_to_batch(self, batch: Batch, rows: np.ndarray) -> dict[str, Any]:
        def where() -> str:
            return f"a batch of {len(rows)} rows, the first of them {self.locate(rows[0])}"

        try:
            result = self._call(batch, where)
        except Exception as error:
            if traits(self._function).takes_batches and isinstance(error, DataError):
                raise self.locate(rows[error.record or 0]).error(str(error)) from error.__cause__
            if len(rows) > 1:
                self._note_failing_row(error, rows)
            raise
        for name, values in result.items():
            if not isinstance(values, list | tuple):
                values = result[name] = np.asanyarray(values)
            if getattr(values, "ndim", 1) == 0 or len(values) != len(rows):
                raise ValueError(
                    f"map(batched=True) needs one value of {name!r} for each row, but got "
                    f"{values!r:.60} for {where()}. To drop rows use filter; to add rows, explode."
                )
        return result

    def _note_failing_row(self, error: Exception, rows: np.ndarray) -> None:
        """Name a row on which the function raises this error by itself, found by halving."""

        def raises(part: np.ndarray) -> bool:
            try:
                self._function(self.view.read(part))
            except Exception as other:
                return isinstance(other, type(error))
            return False

        while len(rows) > 1:
            first, second = np.array_split(rows, 2)
            rows = first if raises(first) else second
        if raises(rows):
            error.add_note(f"It also fails on this row alone: {self.locate(rows[0])}.")

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        if not len(rows):
            return {name: collate([], self.spec[name]) for name in fields}
        if len(rows) > _MAX_RAGGED_ROWS and any(map(is_flat, self.spec.values())):
            return join([self.read(part, fields) for part in in_pieces(rows, _MAX_RAGGED_ROWS)])
        result = self._apply_to_batch(self.view.read(rows), rows)
        check_same_fields(result, self.spec, lambda: self.locate(rows[0]), "map")

        def column(name: str) -> np.ndarray:
            part = f"field {name!r} after map"
            return checked_column(result[name], self.spec[name], self.locator(rows, part), _ADVICE)

        return {name: column(name) for name in fields}


def _passed_on(before: list[Example], after: list[Example], spec: Spec) -> Spec:
    """The field of each result that is, in every example, the very value that was given."""
    given = {tuple(id(b[name]) for b in before): spec[name] for name in reversed(list(spec))}
    found = {name: given.get(tuple(id(a.get(name)) for a in after)) for name in after[0]}
    return {name: field for name, field in found.items() if field}
