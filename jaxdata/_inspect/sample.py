"""A few rows of a Dataset, a Stream or a batch, with what is known about their fields."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.fields import Batch, Field, Spec, describe, flatten, join, object_array, widest
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.stream.stream import Stream

Viewable = Dataset | Stream | Mapping[str, Any]

_CLASS_FIELDS = ("label", "y")
_BOX_FIELDS = ("bbox", "bboxes", "box", "boxes")


@dataclasses.dataclass(frozen=True)
class Sample:
    """Columns on the host, and a field for each."""

    batch: Batch
    spec: Spec

    def __len__(self) -> int:
        return len(next(iter(self.batch.values())))


def take(x: Viewable, count: int | None = None, names: Sequence[str] | None = None) -> Sample:
    """The first rows of a dataset, of a stream's next batch or of a batch; no stream moves."""
    known: Spec = {}
    if isinstance(x, Dataset):
        batch, known = _rows(x[:count]), x.spec
    elif isinstance(x, Stream):
        batch, known = _upcoming(x, count), x._plan.view.spec
    elif isinstance(x, Mapping) and x:
        batch = _on_host(x)
    else:
        raise TypeError(
            f"Expected a Dataset, a Stream or one batch (a dict of arrays), got {x!r:.80}."
        )
    batch = {name: column[:count] for name, column in batch.items()}
    spec = {name: _field(name, column, known.get(name)) for name, column in batch.items()}
    if names is not None:
        spec = _named(spec, names)
    return Sample(batch, spec)


def _rows(dataset: Dataset) -> Batch:
    if not len(dataset):
        return {name: object_array([]) for name in dataset.spec}
    parts = list(dataset._view.chunks(ANY_SHAPE))
    # Images of a size that was only inferred may stack in one chunk and not in the next.
    for name in dataset.spec:
        if len({part[name].shape[1:] for part in parts}) > 1:
            for part in parts:
                part[name] = object_array(list(part[name]))
    return join(parts)


def _upcoming(stream: Stream, count: int | None) -> Batch:
    plan = stream._plan
    if not plan.is_plain:
        return stream.at(stream.step)
    # Unlike `at`, this builds no cache for the sake of one look.
    return plan.view.read(plan.indices(stream.step, 1, stream._slots[:count])[0], ANY_SHAPE)


def _on_host(batch: Mapping[str, Any]) -> Batch:
    columns = {name: np.asarray(values) for name, values in flatten(batch).items()}
    if len({column.shape[:1] for column in columns.values()} | {()}) != 2 or not all(
        column.ndim for column in columns.values()
    ):
        shapes = ", ".join(f"{name!r} is {column.shape}" for name, column in columns.items())
        raise ValueError(
            f"A batch has the same number of rows in every field, but {shapes}. "
            "For one example, pass a slice such as dataset[3:4]."
        )
    real = columns.pop("_mask", slice(None))
    return {name: column[real] for name, column in columns.items()}


def _field(name: str, column: np.ndarray, known: Field | None) -> Field:
    """The declared field, unless a transform has made it something else."""
    if known is not None and (column.dtype == object or not len(column)):
        return known
    if known is not None and column.ndim - 1 == len(known.shape):
        return dataclasses.replace(known, shape=column.shape[1:], dtype=column.dtype)
    if column.dtype == object or not len(column):
        return widest(column)
    return describe(column[0])


def _named(spec: dict[str, Field], names: Sequence[str]) -> dict[str, Field]:
    chosen = [name for name in _CLASS_FIELDS if name in spec] or [
        name for name, field in spec.items() if field.dtype.kind in "iu" and field.shape == ()
    ]
    if not chosen:
        raise ValueError("names= is for an integer class field, and there is none.")
    return spec | {chosen[0]: dataclasses.replace(spec[chosen[0]], names=names, kind="label")}


def is_class(name: str, field: Field) -> bool:
    """Whether a field is declared as classes, or is named as they usually are."""
    return field.kind == "label" or name in _CLASS_FIELDS


def is_box(name: str, field: Field) -> bool:
    """Whether a field is declared as boxes, or is named and shaped like them."""
    named = name.rpartition("/")[2] in _BOX_FIELDS and field.dtype.kind == "f"
    return field.kind == "box" or (named and field.shape[-1:] == (4,))


def class_name(value: Any, field: Field) -> str:
    """A class id as people read it."""
    index = int(value)
    if field.names is not None and 0 <= index < len(field.names):
        return field.names[index]
    return "no label" if index == -1 else str(index)


def distinct_names(names: Sequence[str]) -> list[str]:
    """Class names, with the id added to any that occurs twice, as "crane" does in ImageNet."""
    unique, counts = np.unique(np.array(names, object), return_counts=True)
    repeated = set(unique[counts > 1])
    return [f"{name} ({i})" if name in repeated else name for i, name in enumerate(names)]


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
    if field is not None and field.names is not None and isinstance(value, np.integer):
        value = class_name(value, field)
    text = f"{value:.5g}" if isinstance(value, float | np.floating) else str(value)
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:width])
    return shown + "…" * (len(text) > width)
