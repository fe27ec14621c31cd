"""Running totals for one field, in bounded memory."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._core.fields import Field
from jaxdata._inspect.pictures import is_picture
from jaxdata._inspect.sample import distinct_names

_MAX_CHANNELS = 4096
_MAX_NUMBERS = 1000
_MAX_TEXTS = 100
_SAMPLED = 20_000


@dataclasses.dataclass(frozen=True, eq=False)
class FieldStatistics:
    """What one field holds. Anything that does not apply is `None`.

    Attributes:
        shape: The declared shape.
        dtype: The stored dtype.
        smallest: The least length seen along each axis.
        largest: The greatest length seen along each axis.
        min: The least value that is not missing.
        max: The greatest value that is not missing.
        mean: In stored units: one for each channel of an image or column of a vector (the last
            axis), and otherwise one number.
        std: The population standard deviation, shaped like `mean`.
        missing: How many values are NaN, infinite, label -1 or empty text.
        counts: How often each class occurs, by name; for other integers and text, each value,
            when there are few.
    """

    shape: tuple[int | None, ...]
    dtype: np.dtype
    smallest: tuple[int, ...] | None
    largest: tuple[int, ...] | None
    min: Any
    max: Any
    mean: Any
    std: Any
    missing: int
    counts: dict[Any, int] | None


class Tally:
    """Takes a field's columns one after another."""

    def __init__(self, name: str, field: Field, rows: int) -> None:
        self.field = field
        self._rows = max(rows, 1)
        width = field.shape[-1] if field.shape else None
        grey = len(field.shape) == 2 and is_picture(name, field)
        self._channels = width if width and width <= _MAX_CHANNELS and not grey else None
        self._numeric = field.dtype.kind in "biufV"
        self._count, self._mean, self._squares = np.zeros((3, self._channels or 1))
        self._low: Any = None
        self._high: Any = None
        self._missing = 0
        self._shapes: np.ndarray | None = None
        discrete = field.kind in ("label", "mask") or field.shape in ((), (1,))
        countable = field.dtype == object or (discrete and field.dtype.kind in "biu")
        self._counts: collections.Counter | None = collections.Counter() if countable else None
        self._random = np.random.default_rng(0)
        #: Values drawn evenly from all rows, for histograms.
        self.sampled: list[np.ndarray] = []

    def add(self, column: np.ndarray) -> None:
        """Count one column of a batch."""
        if not len(column):
            return
        if column.dtype == object and isinstance(column.flat[0] if column.size else 0, np.ndarray):
            self._add_shapes([_extent(value) for value in column])
            leaves = [leaf.ravel() for leaf in _leaves(column) if leaf.size]
            values = np.concatenate(leaves) if leaves else np.empty(0)
        else:
            self._add_shapes([column.shape[1:]])
            values = column.ravel()
        if not values.size:
            return
        if self.field.dtype == object:
            self._missing += sum(not text for text in values)
            self._add_counts(collections.Counter(filter(None, values)), _MAX_TEXTS)
        elif self._numeric:
            self._add_numbers(values.astype(np.float32) if values.dtype.kind == "V" else values)
            quota = math.ceil(_SAMPLED * len(column) / self._rows)
            few = values if quota >= len(values) else self._random.choice(values, quota)
            self.sampled.append(few.astype(np.float64))

    def _add_shapes(self, shapes: list[tuple[int, ...]]) -> None:
        rank = len(self.field.shape)
        seen = np.array([(*shape, *[0] * rank)[:rank] for shape in shapes], np.int64)
        seen = seen if self._shapes is None else np.concatenate([seen, self._shapes])
        self._shapes = np.stack([seen.min(0), seen.max(0)])

    def _add_counts(self, counts: dict[Any, int], limit: int) -> None:
        if self._counts is not None:
            self._counts.update(counts)
            if len(self._counts) > limit:
                self._counts = None

    def _add_numbers(self, values: np.ndarray) -> None:
        valid = None
        if values.dtype.kind == "f":
            valid = np.isfinite(values)
        elif self.field.kind == "label" and values.dtype.kind == "i":
            valid = values != -1
        present = values if valid is None or valid.all() else values[valid]
        self._missing += len(values) - len(present)
        if not len(present):
            return
        low, high = present.min().item(), present.max().item()
        self._low = low if self._low is None else min(low, self._low)
        self._high = high if self._high is None else max(high, self._high)
        if self._counts is not None:
            found, counts = np.unique(present, return_counts=True)
            limit = _MAX_NUMBERS + (self.field.num_classes or 0)
            self._add_counts(dict(zip(found.tolist(), counts.tolist(), strict=True)), limit)
        self._add_moments(values, None if present is values else valid)

    def _add_moments(self, values: np.ndarray, valid: np.ndarray | None) -> None:
        """Merge means and squared deviations, which unlike sums of squares don't cancel."""
        width = len(self._count)
        lines = values.reshape(-1, width).T.astype(np.float64, order="C")
        count = np.full(width, lines.shape[1])
        if valid is not None:
            valid = valid.reshape(-1, width).T
            lines[~valid], count = 0, valid.sum(1)
        mean = lines.sum(1) / np.maximum(count, 1)
        lines -= mean[:, None]
        if valid is not None:
            lines *= valid
        share = count / np.maximum(self._count + count, 1)
        shift = mean - self._mean
        self._squares += np.einsum("ij,ij->i", lines, lines) + shift**2 * self._count * share
        self._mean += shift * share
        self._count += count

    def result(self) -> FieldStatistics:
        """The totals so far."""
        field = self.field
        mean: Any = None
        std: Any = None
        if self._low is not None and field.kind not in ("label", "mask"):
            count = np.where(self._count > 0, self._count, np.nan)
            mean, std = self._mean + 0 * count, np.sqrt(self._squares / count)
            if self._channels is None:
                mean, std = mean.item(), std.item()
        smallest, largest = (
            (None,) * 2 if self._shapes is None else map(tuple, self._shapes.tolist())
        )
        return FieldStatistics(
            field.shape,
            field.dtype,
            smallest,
            largest,
            self._low,
            self._high,
            mean,
            std,
            self._missing,
            self._named_counts(),
        )

    def _named_counts(self) -> dict[Any, int] | None:
        if self._counts is None:
            return None
        if self.field.dtype == object:
            return dict(self._counts.most_common())
        names = dict(enumerate(distinct_names(self.field.names or ())))
        return {names.get(i, i): self._counts[i] for i in sorted({*names, *self._counts})}


def _leaves(value: np.ndarray) -> Iterator[np.ndarray]:
    if value.dtype == object and value.size and isinstance(value.flat[0], np.ndarray):
        for item in value.flat:
            yield from _leaves(item)
    else:
        yield value


def _extent(value: np.ndarray) -> tuple[int, ...]:
    """A value's shape; of a ragged one, the shape that would hold it."""
    if value.dtype == object and value.size and isinstance(value.flat[0], np.ndarray):
        inner = [_extent(item) for item in value.flat]
        rank = max(map(len, inner))
        return (*value.shape, *np.max([(*s, *[0] * rank)[:rank] for s in inner], 0).tolist())
    return value.shape
