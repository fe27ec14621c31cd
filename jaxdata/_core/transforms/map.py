"""`Dataset.map`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import listing, user_fault
from jaxdata._core.fields import (
    Batch,
    Example,
    Field,
    Spec,
    check_fields,
    conform_column,
    examples,
    flatten,
    fresh,
    widest,
)
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.pickling import Cloudpickled
from jaxdata._core.source import ANY_SHAPE, STRICT, Decoding
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper


class Mapped(Wrapper):
    """A function applied to each example as it is read."""

    def __init__(self, view: View, function: Callable[[Example], Example], spec: Spec) -> None:
        super().__init__(view)
        if not callable(function):
            raise TypeError(f"map needs a function of one example, got {function!r}.")
        if not len(view.rows):
            raise ValueError(
                "Can't map an empty dataset: there is no example to learn fields from."
            )
        self._function, self.cacheable = function, False
        # The function may name fields that it passes on as they are, which need not wait for it.
        self._touched: tuple[str, ...] | None = getattr(function, "touches", None)
        rows = evenly_spaced(len(self), 1 if self.remote else 4)
        before = examples(view.read(rows, ANY_SHAPE))
        after = [self._apply(example, row) for example, row in zip(before, rows, strict=True)]
        check_fields(spec or after[0], after[0])
        # Class names, and lengths that vary, follow a value that is passed on or renamed.
        passed = {tuple(id(b[name]) for b in before): view.spec[name] for name in view.fields[::-1]}
        self.spec = {
            name: spec.get(name)
            or passed.get(tuple(id(a.get(name)) for a in after))
            or self._infer(name, [example[name] for example in after if name in example])
            for name in after[0]
        }

    def _infer(self, name: str, values: list) -> Field:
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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": Cloudpickled(self._function)}

    def changes(self, field: str) -> bool:
        return self._touched is None or field in self._touched

    def input_fields(self, fields: Sequence[str]) -> Sequence[str]:
        return self.view.fields if any(map(self.changes, fields)) else fields

    def check_batchable(self, fields: Sequence[str]) -> None:
        """Every result is held to the spec as it is read."""

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        if not any(map(self.changes, fields)):
            return super().read(rows, fields, decoding)
        results: list[Example] = []
        for start in range(0, len(rows), 32):
            part = rows[start : start + 32]
            results += map(self._apply, examples(self.view.read(part, ANY_SHAPE)), part)
        for row, result in zip(rows, results, strict=True):
            if result.keys() != self.spec.keys():
                raise self.locate(row).error(
                    f"map gave the fields {listing(result)}, but "
                    f"{listing(self.spec)} for the first row. Return the same fields for each."
                )
        return {name: self._column(name, results, rows) for name in fields}

    def _column(self, name: str, results: list[Example], rows: np.ndarray) -> np.ndarray:
        return conform_column(
            [result[name] for result in results],
            self.spec[name],
            lambda i: self.locate(rows[i]).within(f"field {name!r} after map"),
            "If it varies, declare it: map(fn, spec={name: Field((None,), dtype)}).",
        )
