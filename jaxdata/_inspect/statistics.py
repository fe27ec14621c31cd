"""A summary of every field of a dataset, which prints and plots."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata._core.cache.policy import prepare
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import unknown
from jaxdata._core.fields import Batch, Spec, check_fields
from jaxdata._core.progress import Progress
from jaxdata._core.source import ANY_SHAPE
from jaxdata._inspect.grid import PLAIN
from jaxdata._inspect.html import block, table
from jaxdata._inspect.sample import brief
from jaxdata._inspect.tally import FieldStatistics, Tally

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_HEADS = ("field", "type", "range", "mean", "std", "missing")
_LISTED = 20
_PANELS = 24


def statistics(dataset: Dataset, *, progress: bool = True) -> "Statistics":
    """Summarise every field in one pass, in bounded memory.

    For example, `stats["image"].mean` and `.std` hold one number per channel, in stored units, and
    `stats["label"].counts` maps class names to rows.

    Args:
        dataset: The rows to count. `select` and slices make the pass shorter.
        progress: Whether a long pass shows a progress bar.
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


class Statistics(Mapping[str, FieldStatistics]):
    """`{field: its statistics}`, with the number of `rows` counted."""

    def __init__(self, spec: Spec, expected: int, batches: Iterable[Batch]) -> None:
        self._tallies = {name: Tally(name, field, expected) for name, field in spec.items()}
        self.rows = 0
        for batch in batches:
            for name, tally in self._tallies.items():
                tally.add(batch[name])
            self.rows += len(batch[name])
        self._fields = {name: tally.result() for name, tally in self._tallies.items()}

    def __getitem__(self, name: str) -> FieldStatistics:
        if name not in self._fields:
            raise KeyError(unknown("field", name, self._fields))
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain values that strict JSON can hold."""
        fields = {
            name: {**_plain(dataclasses.asdict(found)), "kind": self._tallies[name].field.kind}
            for name, found in self.items()
        }
        return {"rows": self.rows, "fields": fields}

    def __repr__(self) -> str:
        rows = [_HEADS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        notes = self._notes()
        return "\n".join([f"{self.rows:,} rows", *lines, *[""] * bool(notes), *notes])

    def _repr_html_(self) -> str:
        rows = table(_HEADS, (map(escape, row) for row in self._rows()))
        notes = "".join(f"<p>{escape(note)}</p>" for note in self._notes())
        return block(f"<p><b>{self.rows:,} rows</b></p>{rows}{notes}")

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (
                brief(name),
                repr(self._tallies[name].field),
                "" if found.min is None else f"{brief(found.min)} to {brief(found.max)}",
                _numbers(found.mean),
                _numbers(found.std),
                f"{found.missing:,}",
            )
            for name, found in self.items()
        ]

    def _notes(self) -> list[str]:
        notes = []
        for name, found in self.items():
            if found.smallest and found.largest and found.smallest != found.largest:
                shapes = f"{list(found.smallest)} to {list(found.largest)}"
                notes.append(f"{brief(name)}: shapes from {shapes}")
            if counts := self._classes(name):
                listed = [f"{brief(key, width=30)} ({n:,})" for key, n in counts.items()][:_LISTED]
                if len(counts) > _LISTED:
                    sizes = f"{min(counts.values()):,} to {max(counts.values()):,}"
                    listed.append(f"… {len(counts):,} classes of {sizes} each")
                notes.append(f"{brief(name)}: {', '.join(listed)}")
        return notes

    def _classes(self, name: str) -> dict[Any, int]:
        """The counts, where they say more than a range does."""
        counts = self[name].counts or {}
        few = len(counts) <= _LISTED and max(counts.values(), default=0) > 1
        return counts if few or self._tallies[name].field.names else {}

    def plot(self, fields: Sequence[str] | None = None) -> "Figure":
        """A Matplotlib figure of class counts, and histograms of a sample of other values.

        Args:
            fields: The fields to draw; by default the first 24 that have numbers or classes.
        """
        import matplotlib.pyplot as plt

        names = list(self) if fields is None else check_fields(fields, self)
        names = [name for name in names if self._classes(name) or self[name].min is not None]
        if not (names := names[: _PANELS if fields is None else None]):
            raise ValueError("There is nothing to plot: no field has numbers or classes.")
        cols = min(len(names), 3)
        rows = math.ceil(len(names) / cols)
        figure = plt.figure(figsize=(3.8 * cols, 2.9 * rows), layout="constrained")
        for i, name in enumerate(names):
            axes = figure.add_subplot(rows, cols, i + 1)
            axes.set_title(brief(name, width=36), **PLAIN)
            axes.spines[["top", "right"]].set_visible(False)
            if counts := self._classes(name):
                _draw_counts(axes, counts)
            else:
                _draw_histogram(axes, self._tallies[name])
        return figure


def _draw_counts(axes: "Axes", counts: dict[Any, int]) -> None:
    if len(counts) > _LISTED:
        axes.stairs(sorted(counts.values(), reverse=True), fill=True)
        axes.set(xlabel="classes, largest first", ylabel="count")
        return
    axes.barh(range(len(counts)), list(counts.values()))
    labels = [brief(key, width=18) for key in counts]
    axes.set_yticks(range(len(counts)), labels, fontsize=9 if len(counts) <= 12 else 7, **PLAIN)
    axes.invert_yaxis()
    axes.set_xlabel("count")


def _draw_histogram(axes: "Axes", tally: Tally) -> None:
    values = np.concatenate(tally.sampled)
    values = values[np.isfinite(values)]
    bins: Any = 32
    if tally.field.dtype.kind in "biu" and len(values) and np.abs(values).max() < 2**50:
        # Bins of a whole width, or some would hold more integers than their neighbours.
        width = math.ceil((np.ptp(values) + 1) / bins)
        bins = np.arange(values.min() - 0.5, values.max() + width, width)
    axes.hist(values, bins, weights=np.full(len(values), 1 / max(len(values), 1)))
    axes.set(xlabel="value", ylabel="share")


def _numbers(values: Any) -> str:
    if values is None:
        return ""
    values = np.ravel(values)
    text = ", ".join(f"{value:.4g}" for value in values[:4]) + ", …" * (len(values) > 4)
    return f"[{text}]" if len(values) > 1 else text


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value.name if isinstance(value, np.dtype) else value
