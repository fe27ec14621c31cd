"""Running totals for one field, in bounded memory."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from jaxdata._core.fields import Field, is_flat
from jaxdata._inspect.pictures import is_picture
from jaxdata._inspect.sample import names_by_id

_MAX_CHANNELS = 4096
_MAX_NUMBERS = 1000
_MAX_TEXTS = 100
_PERCENTILES = (50, 90, 99)
_SAMPLED = 20_000


@dataclass(init=False, eq=False)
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
        total_length: For a sequence whose length varies, the sum of the lengths: its tokens.
        length_percentiles: For such a sequence, `{50: …, 90: …, 99: …}`: the least length that
            holds that many rows in a hundred.
    """

    shape: tuple[int | None, ...]
    dtype: np.dtype
    smallest: tuple[int, ...] | None = None
    largest: tuple[int, ...] | None = None
    min: Any = None
    max: Any = None
    mean: Any = None
    std: Any = None
    missing: int = 0
    counts: Any = None
    total_length: int | None = None
    length_percentiles: dict[int, int] | None = None

    def __init__(self, name: str, field: Field, rows: int) -> None:
        """Begin with nothing counted. `add` takes `rows` rows in all, and then `finish` is due."""
        self.field, self.shape, self.dtype, self._rows = field, field.shape, field.dtype, rows
        width = field.shape[-1] if field.shape else None
        is_grey = len(field.shape) == 2 and is_picture(name, field)
        self._channels = width if width and width <= _MAX_CHANNELS and not is_grey else None
        self._count, self._mean, self._squares = np.zeros((3, self._channels or 1))
        is_discrete = field.kind in ("label", "mask") or field.shape in ((), (1,))
        if field.dtype == object or (is_discrete and field.dtype.kind in "biu"):
            self.counts = Counter()
        self._lengths: Counter[int] = Counter()
        #: Values drawn evenly from all rows, for histograms.
        self.sampled: list[np.ndarray] = []

    def add(self, column: np.ndarray) -> None:
        """Count one column of a batch."""
        if is_flat(self.field):
            self._lengths.update(map(len, column))
        shapes, values = [column.shape[1:]], column.ravel()
        if _is_nested(column):
            shapes, values = _unnest(column)
            shapes = [(*column.shape[1:], *shape) for shape in shapes]
        if self.smallest and self.largest:
            shapes += [self.smallest, self.largest]
        lengths = list(zip_longest(*shapes, fillvalue=0))
        self.smallest, self.largest = tuple(map(min, lengths)), tuple(map(max, lengths))
        if self.dtype == object:
            texts = [repr(v) if isinstance(v, list | dict) else v for v in values if v]
            self.missing += len(values) - len(texts)
            self._add_counts(texts, _MAX_TEXTS)
        elif self.dtype.kind in "biufV" and len(values):  # V is bfloat16
            self._add_numbers(values.astype(float if self.dtype.kind == "V" else self.dtype))
            quota = min(math.ceil(_SAMPLED * len(column) / self._rows), len(values))
            random = np.random.default_rng(len(self.sampled))
            self.sampled.append(random.choice(values, quota, replace=False).astype(float))

    def _add_counts(self, values: Any, limit: int) -> None:
        if self.counts is not None:
            self.counts.update(values)
            if len(self.counts) > limit:
                self.counts = None

    def _add_numbers(self, values: np.ndarray) -> None:
        present = values[values != -1 if self.field.kind == "label" else np.isfinite(values)]
        self.missing += len(values) - len(present)
        if not len(present):
            return
        ends = [present.min().item(), present.max().item()]
        if self.min is not None:
            ends += [self.min, self.max]
        self.min, self.max = min(ends), max(ends)
        if self.counts is not None:
            found, counts = np.unique(present, return_counts=True)
            limit = _MAX_NUMBERS + len(self.field.names or ())
            self._add_counts(dict(zip(found.tolist(), counts.tolist(), strict=True)), limit)
        if self.field.kind not in ("label", "mask"):
            self._add_moments(values.reshape(-1, len(self._count)).T.astype(float, order="C"))

    def _add_moments(self, channels: np.ndarray) -> None:
        """Merge means and squared deviations, which unlike sums of squares don't cancel."""
        gaps = ~np.isfinite(channels)
        count = channels.shape[1] - np.count_nonzero(gaps, axis=1)
        channels[gaps] = 0
        mean = channels.sum(1) / np.maximum(count, 1)
        channels -= mean[:, None]
        channels[gaps] = 0
        share, shift = count / np.maximum(self._count + count, 1), mean - self._mean
        self._squares += np.einsum("ij,ij->i", channels, channels) + shift**2 * self._count * share
        self._mean += shift * share
        self._count += count

    def finish(self) -> None:
        """Work out the mean and the deviation, and put the counts in order, by name."""
        if self._lengths:
            lengths, rows = np.transpose([*self._lengths.items()])
            found = np.percentile(lengths, _PERCENTILES, method="inverted_cdf", weights=rows)
            self.total_length = int(lengths @ rows)
            self.length_percentiles = dict(zip(_PERCENTILES, found.tolist(), strict=True))
        if self._count.any():
            self.mean = np.where(self._count, self._mean, np.nan)
            self.std = np.sqrt(self._squares / np.where(self._count, self._count, np.nan))
            if self._channels is None:
                self.mean, self.std = self.mean.item(), self.std.item()
        if self.counts is None:
            return
        if self.dtype == object:
            self.counts = dict(self.counts.most_common())
        else:
            names = names_by_id(self.field)
            self.counts = {names.get(i, i): self.counts[i] for i in sorted({*names, *self.counts})}


def _is_nested(array: np.ndarray) -> bool:
    return array.size > 0 and isinstance(array.flat[0], np.ndarray)


def _unnest(arrays: np.ndarray) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """The shape that would hold each of some arrays, which may be ragged, and all their values."""
    shapes, parts = [], []
    for array in arrays.flat:
        inner, values = _unnest(array) if _is_nested(array) else ([], array.ravel())
        shapes.append((*array.shape, *map(max, zip_longest(*inner, fillvalue=0))))
        parts.append(values)
    return shapes, np.concatenate(parts)
