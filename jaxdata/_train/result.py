"""What `fit` returns."""

import dataclasses
import html
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flax import nnx
    from matplotlib.figure import Figure

_TABLE_ROWS = 10
_PANELS_PER_ROW = 3


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The record of a run. The trained weights are in the model that was passed to `fit`.

    Attributes:
        history: One dict for each log: `step`, each metric's mean since the entry before, and
            `val_<metric>` where validation ran.
        step: The number of steps taken, with those before a resume.
        optimizer: The `nnx.Optimizer`; pass it to `fit` to carry on.
        examples_per_second: The rate of this call's steps over all hosts, without compiling,
            validation, callbacks and checkpoints.
        input_wait: The share of that time in which the device waited for data, from 0 to 1.
        ema_model: With `ema=`, a copy of the model that has the averaged weights.
    """

    history: list[dict[str, Any]]
    step: int
    optimizer: "nnx.Optimizer"
    examples_per_second: float
    input_wait: float
    ema_model: "nnx.Module | None" = None
    _validation_sets: tuple[str, ...] = ("val",)

    def __repr__(self) -> str:
        last = self.history[-1] if self.history else {}
        metrics = [f"{name} {value:.4g}" for name, value in last.items() if name != "step"]
        return f"Result({', '.join([f'step {self.step:,}', *metrics])}; {self._speed()})"

    def _speed(self) -> str:
        return f"{self.examples_per_second:,.0f} examples/s, input wait {self.input_wait:.0%}"

    def _names(self) -> list[str]:
        return list(dict.fromkeys(k for entry in self.history for k in entry if k != "step"))

    def _repr_html_(self) -> str:
        names, shown = self._names(), self.history[-_TABLE_ROWS:]
        head = "".join(f"<th>{html.escape(name)}</th>" for name in ["step", *names])
        body = "".join(
            f"<tr><td>{entry['step']:,}</td>"
            + "".join(f"<td>{f'{entry[k]:.4g}' if k in entry else ''}</td>" for k in names)
            + "</tr>"
            for entry in shown
        )
        cut = len(shown) < len(self.history)
        part = f"; the last {len(shown)} of {len(self.history):,} entries" if cut else ""
        return (
            f"<div><p><b>Result</b>: step {self.step:,}, {self._speed()}{part}</p>"
            f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
        )

    def plot(self) -> "Figure":
        """A Matplotlib figure with a panel for each metric: training and validation by step."""
        from matplotlib import pyplot, ticker

        sets = {"training": ""} | {
            "validation" if name == "val" else name: f"{name}_" for name in self._validation_sets
        }
        prefixes = sorted(sets.values(), key=len, reverse=True)
        bare = (
            name.removeprefix(next(filter(name.startswith, prefixes))) for name in self._names()
        )
        metrics = list(dict.fromkeys(bare))
        if not metrics:
            raise ValueError("There is nothing to plot: the history holds no metric.")
        cols = min(len(metrics), _PANELS_PER_ROW)
        rows = math.ceil(len(metrics) / cols)
        figure = pyplot.figure(figsize=(4.2 * cols, 3.2 * rows), layout="constrained")
        for index, metric in enumerate(metrics, 1):
            axes = figure.add_subplot(rows, cols, index)
            for number, (label, prefix) in enumerate(sets.items()):
                name, color = prefix + metric, f"C{number}"
                if points := [(e["step"], e[name]) for e in self.history if name in e]:
                    marker = "o" if len(points) <= 30 else None
                    steps, values = zip(*points, strict=True)
                    axes.plot(steps, values, label=label, color=color, marker=marker, markersize=3)
            axes.set_title(metric, parse_math=False)
            axes.set_xlabel("step")
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axes.grid(alpha=0.3)
            axes.legend()
        return figure
