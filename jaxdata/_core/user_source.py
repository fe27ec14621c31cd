"""Users' own sources."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, Location, user_fault
from jaxdata._core.fields import Batch, Field, conform_column, fresh, is_dense
from jaxdata._core.pickling import Cloudpickled
from jaxdata._core.rows import Rows
from jaxdata._core.source import STRICT, Decoding, Source


class UserSource(Source):
    """Holds an object with `__len__`, `spec` and `read` to what its spec promises."""

    def __init__(self, source: Any) -> None:
        if missing := [name for name in ("__len__", "spec", "read") if not hasattr(source, name)]:
            raise TypeError(
                f"A source needs __len__, spec and read(indices, fields); {type(source).__name__} "
                f"lacks {', '.join(missing)}. For arrays, use jaxdata.from_arrays."
            )
        spec = source.spec
        if not isinstance(spec, Mapping) or not all(isinstance(f, Field) for f in spec.values()):
            raise TypeError(f"A source's spec maps names to jaxdata.Field, got {spec!r:.200}.")
        self.spec = dict(spec)
        self._source = source
        self._length = len(source)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": Cloudpickled(self._source)}

    def __len__(self) -> int:
        return self._length

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        try:
            got = self._source.read(rows.copy(), list(fields))
        except Exception as error:
            user_fault(error, f"While reading {type(self._source).__name__}.")
            raise
        if not hasattr(got, "get"):
            raise TypeError(f"A source's read must return a dict of arrays, got {got!r:.80}.")
        return {name: self._checked(name, got.get(name), rows) for name in fields}

    def _checked(self, name: str, values: Any, rows: np.ndarray) -> np.ndarray:
        field, owner = self.spec[name], f"{type(self._source).__name__}.read"
        if values is None or len(values) != len(rows):
            count = 0 if values is None else len(values)
            raise DataError(f"{owner} gave {count} values of {name!r} for {len(rows)} indices.")
        exact = isinstance(values, np.ndarray) and values.dtype == field.dtype
        if exact and is_dense(field) and values.shape[1:] == field.shape:
            return np.array(values)  # the source may reuse its buffer
        if None in field.shape:
            values = [fresh(value) for value in values]
        advice = "Correct the source or its spec."
        return conform_column(
            values, field, lambda i: Location(f"{owner}, {name!r}, row {rows[i]}"), advice
        )

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return [(id(self._source), rows)]
