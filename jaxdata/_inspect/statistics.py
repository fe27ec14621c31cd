"""A summary of every field of a dataset, which prints and plots."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata._core.cache.policy import prepare
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import unknown
from jaxdata._core.fields import Batch, Spec, check_fields
from jaxdata._core.progress import Progress
from jaxdata._core.source import ANY_SHAPE
from jaxdata._inspect.grid import PLAIN, new_grid
from jaxdata._inspect.sample import brief
from jaxdata._inspect.tally import FieldStatistics

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_HEADS = ("field", "type", "range", "mean", "std", "missing")
_LISTED = 20
_PANELS = 24


def statistics(dataset: Dataset, *, progress: bool = True) -> "Statistics":
    """Summarise every field in one pass, in bounded memory.

    An image's `mean` and `std` hold one number per channel, in stored units, and a label's `counts`
    maps class names to rows.

    Args:
        dataset: The rows to count. `select` and slices make the pass shorter.
        progress: Whether a long pass shows a progress bar.

    Returns:
        `{field: its statistics}`, which prints, and has `rows`, `to_dict()` for JSON and
        `plot(fields=None)`. The numbers cover every row; only the histograms use a sample, of about
        20,000 values. A field's attributes are None where they don't apply:

        shape, dtype        as declared
        smallest, largest   the least and greatest length along each axis
        min, max            the range
        mean, std           along the last axis if it is fixed and at most 4,096 long, else one
        total_length        of a sequence that varies: its items in all
        length_percentiles  the lengths that hold 50, 90 and 99% of its rows
        missing             values that are NaN, infinite, label -1 or empty text; nothing else
                            counts them
        counts              by class name; by value for up to 1,000 integers or 100 texts

    Example:
        >>> stats = jd.statistics(jd.from_arrays({"kg": [1.0, np.nan, 3.0], "pet": list("aab")}))
        >>> stats["kg"].mean, stats["kg"].missing, stats["pet"].counts
        (2.0, 1, {'a': 2, 'b': 1})
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"statistics needs a Dataset, got {type(dataset).__name__}. "
            "For a stream, pass the dataset it reads; for a batch, "
            "use statistics(from_arrays(batch))."
        )
    view = dataset._view
    prepare(view, "look")
    with Progress("Statistics", len(dataset), enabled=progress) as bar:

        def batches() -> Iterator[Batch]:
            for batch in view.chunks(ANY_SHAPE):
                yield batch
                bar.advance(len(batch[view.fields[0]]))

        return Statistics(dataset.spec, len(dataset), batches())


class Statistics(dict[str, FieldStatistics]):
    """`{field: its statistics}`, with the number of `rows` counted."""

    def __init__(self, spec: Spec, expected: int, batches: Iterable[Batch]) -> None:
        self.update({name: FieldStatistics(name, field, expected) for name, field in spec.items()})
        self.rows = 0
        for batch in batches:
            for name, found in self.items():
                found.add(batch[name])
            self.rows += len(batch[name])
        for found in self.values():
            found.finish()

    def __missing__(self, name: str) -> None:
        raise KeyError(unknown("field", name, self))

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain values that strict JSON can hold."""
        fields = {n: asdict(f) | {"kind": f.field.kind} for n, f in self.items()}
        return as_json({"rows": self.rows, "fields": fields})

    def __repr__(self) -> str:
        rows = [_HEADS] + [
            (
                brief(name),
                repr(found.field),
                "" if found.min is None else f"{brief(found.min)} to {brief(found.max)}",
                "" if found.mean is None else brief(found.mean),
                "" if found.std is None else brief(found.std),
                f"{found.missing:,}",
            )
            for name, found in self.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"{self.rows:,} rows", *lines, "", *self._notes()]).rstrip()

    def _notes(self) -> Iterator[str]:
        for name, found in self.items():
            if found.smallest != found.largest:
                shapes = f"{as_json(found.smallest)} to {as_json(found.largest)}"
                yield f"{brief(name)}: shapes from {shapes}"
            if found.length_percentiles:
                lengths = f"percentiles of length {found.length_percentiles}"
                yield f"{brief(name)}: {found.total_length:,} items; {lengths}"
            counts = _classes(found)
            listed = [f"{brief(key, width=30)} ({n:,})" for key, n in counts.items()][:_LISTED]
            if len(counts) > _LISTED:
                listed.append(f"… {len(counts):,} classes")
            if listed:
                yield f"{brief(name)}: {', '.join(listed)}"

    def plot(self, fields: Sequence[str] | None = None) -> "Figure":
        """A Matplotlib figure of class counts, and histograms of a sample of other values.

        Args:
            fields: The fields to draw; by default the first 24 that have numbers or classes.
        """
        names = self if fields is None else check_fields(fields, self)
        drawn = [name for name in names if _classes(self[name]) or self[name].min is not None]
        if not drawn:
            raise ValueError("There is nothing to plot: no field has numbers or classes.")
        drawn = drawn if fields else drawn[:_PANELS]
        figure = new_grid(len(drawn), 3, 3.8, 2.9)
        for name, axes in zip(drawn, figure.axes, strict=True):
            axes.set_title(brief(name, width=36), **PLAIN)
            counts = _classes(self[name])
            if counts:
                _draw_counts(axes, counts)
            else:
                _draw_histogram(axes, self[name])
        return figure


def _classes(found: FieldStatistics) -> dict[Any, int]:
    """The counts, where they say more than a range does."""
    counts = found.counts or {}
    few = len(counts) <= _LISTED and max(counts.values(), default=0) > 1
    return counts if few or found.field.names else {}


def _draw_counts(axes: "Axes", counts: dict[Any, int]) -> None:
    if len(counts) > _LISTED:
        axes.stairs(sorted(counts.values(), reverse=True), fill=True)
        axes.set(xlabel="classes, largest first", ylabel="count")
        return
    axes.barh(range(len(counts)), list(counts.values()))
    labels = [brief(key, width=18) for key in counts]
    axes.set_yticks(range(len(counts)), labels, fontsize=8, **PLAIN)
    axes.invert_yaxis()
    axes.set_xlabel("count")


def _draw_histogram(axes: "Axes", found: FieldStatistics) -> None:
    values = np.concatenate(found.sampled)
    axes.hist(values[np.isfinite(values)], 32, density=True)
    axes.set(xlabel="value", ylabel="density")


def as_json(value: Any) -> Any:
    """Plain values that strict JSON can hold. A number that is not finite becomes None."""
    if isinstance(value, dict):
        return {str(as_json(key)): as_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | tuple | list):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value.name if isinstance(value, np.dtype) else value
