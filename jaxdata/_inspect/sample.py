"""A few rows of a Dataset, a Stream or a batch, with what is known about their fields."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import printable
from jaxdata._core.fields import Batch, Field, Spec, describe, flatten, join, object_array, widest
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.stream.stream import Stream
from jaxdata._core.view import View

Viewable = Dataset | Stream | Mapping[str, Any]

CLASS_FIELDS = ("label", "y")


def take(
    x: Viewable, count: int | None = None, names: Sequence[str] | None = None
) -> tuple[Batch, dict[str, Field]]:
    """The first rows of a dataset, of a stream's next batch or of a batch, and their fields.

    No stream moves.
    """
    known: Spec = {}
    if isinstance(x, Dataset):
        batch, known = _read(x[:count]._view, count), x.spec
    elif isinstance(x, Stream):
        batch, known = _upcoming(x, count), x._plan.view.spec
    elif isinstance(x, Mapping) and x:
        batch = _on_host(x)
    else:
        raise TypeError(
            f"Expected a Dataset, a Stream or one batch (a dict of arrays), got {x!r:.80}."
        )
    batch = {name: column[:count] for name, column in batch.items()}
    spec = {name: _field(column, known.get(name)) for name, column in batch.items()}
    if names is not None:
        integers = [n for n, field in spec.items() if field.dtype.kind in "iu" and not field.shape]
        name = next((n for n in [*CLASS_FIELDS, "labels", *integers] if n in spec), None)
        if name is None:
            raise ValueError("names= is for an integer class field, and there is none.")
        spec[name] = replace(spec[name], names=names, kind="label")
    return batch, spec


def _upcoming(stream: Stream, count: int | None) -> Batch:
    plan = stream._plan
    if not plan.is_plain:
        return stream.at(stream.step)
    # Unlike `at`, this builds no cache for the sake of one look.
    return _read(plan.rows_at(stream.step, stream._slots[:count]), count)


def _read(view: View, count: int | None) -> Batch:
    """All rows. Where only a few are to be looked at, videos may stay undecoded."""
    if not len(view):
        return dict.fromkeys(view.fields, object_array([]))
    if count is None:
        return join([*view.chunks(ANY_SHAPE)])
    videos = tuple(name for name, field in view.spec.items() if field.kind == "video")
    return view.read(range(len(view)), ANY_SHAPE._replace(borrowed=videos))


def _on_host(batch: Mapping[str, Any]) -> Batch:
    columns = {name: np.asarray(values) for name, values in flatten(batch).items()}
    lengths = {column.shape[:1] for column in columns.values()}
    if len(lengths) > 1 or () in lengths:
        shapes = ", ".join(f"{name!r} is {column.shape}" for name, column in columns.items())
        raise ValueError(
            f"A batch has the same number of rows in every field, but {shapes}. "
            "For one example, pass a slice such as dataset[3:4]."
        )
    real = columns.pop("_mask", slice(None))
    return {name: column[real] for name, column in columns.items()}


def _field(column: np.ndarray, known: Field | None) -> Field:
    """The declared field, unless a transform has made it something else."""
    if column.dtype == object or not len(column):
        return known or widest(column)
    if known and column.ndim - 1 == len(known.shape):
        return replace(known, shape=column.shape[1:], dtype=column.dtype)
    return describe(column[0])


def class_name(value: Any, field: Field) -> str:
    """A class id as people read it."""
    if field.names and 0 <= value < len(field.names):
        return field.names[value]
    return "no label" if value == -1 else str(value)


def names_by_id(field: Field) -> dict[int, str]:
    """Class names, with the id added to any that occurs twice, as "crane" does in ImageNet."""
    counts = Counter(field.names)
    return {i: f"{n} ({i})" if counts[n] > 1 else n for i, n in enumerate(field.names or ())}


def brief(value: Any, field: Field | None = None, width: int = 80) -> str:
    """One value on one short line."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return f"{len(value):,} bytes"
    if isinstance(value, np.ndarray) and value.ndim:
        if value.ndim > 2 or (value.ndim == 2 and value.size > 16):
            return f"{value.dtype}{list(value.shape)}"
        more = f", … {len(value):,} in all" if len(value) > 8 else ""
        return f"[{', '.join(brief(item, field, 20) for item in value[:8])}{more}]"
    if field and field.names and isinstance(value, np.integer):
        value = class_name(value, field)
    text = f"{value:.5g}" if isinstance(value, float | np.floating) else str(value)
    shown = printable(text[:width])
    return f"{shown}…" if len(text) > width else shown
