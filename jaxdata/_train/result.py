"""What `fit` returns."""

import dataclasses
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flax import nnx
    from matplotlib.figure import Figure

_PANELS_PER_ROW = 3


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The record of a run. The trained weights are in the model that was passed to `fit`.

    Attributes:
        history: One dict for each log: `step`, each metric's mean since the entry before, such as
            `grad_norm`, and `val_<metric>` where validation ran. If the loss reports `_count`,
            `items` is its sum since the entry before. `grad_norm` is the gradient's global norm
            before any clipping. There are no timings, so a resumed run's history equals an unbroken
            one's.
        step: The number of steps taken, with those before a resume.
        optimizer: The `nnx.Optimizer`; pass it to `fit` to carry on.
        examples_per_second: The rate of this call's steps over all hosts, without compiling,
            validation, callbacks and checkpoints.
        input_wait: The share of that time in which the device waited for data, from 0 to 1.
        ema_model: With `ema=`, a copy of the model that has the averaged weights.

    Example:
        >>> import optax
        >>> from flax import nnx
        >>> rows = jd.from_arrays({"X": np.eye(2, dtype="float32"), "y": [0, 1]})
        >>> model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> result = jd.fit(model, optax.sgd(0.5), rows.stream(2), steps=4, log_every=2)
        >>> [entry["step"] for entry in result.history]
        [2, 4]
        >>> jd.fit(model, result.optimizer, rows.stream(2), steps=6).step  # two steps more
        6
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

    def _repr_html_(self) -> str:
        table = self._frame().to_html(
            index=False, na_rep="", float_format="{:.4g}".format, max_rows=10
        )
        return f"<div><p><b>Result</b>: step {self.step:,}, {self._speed()}</p>{table}</div>"

    def _frame(self) -> Any:
        import pandas

        return pandas.DataFrame(self.history)

    def plot(self) -> "Figure":
        """A Matplotlib figure with a panel for each metric: training and validation by step.

        Example:
            >>> import optax
            >>> from flax import nnx
            >>> rows = jd.from_arrays({"X": np.eye(2, dtype="float32"), "y": [0, 1]})
            >>> model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
            >>> result = jd.fit(model, optax.sgd(0.5), rows.stream(2), steps=4, log_every=2)
            >>> [axes.get_title() for axes in result.plot().axes]
            ['loss', 'accuracy', 'grad_norm']
        """
        from jaxdata._inspect.grid import new_grid

        labels = {"": "training"} | {
            f"{name}_": "validation" if name == "val" else name for name in self._validation_sets
        }
        frame = self._frame()
        if len(frame.columns) < 2:
            raise ValueError("There is nothing to plot: the history holds no metric.")
        panels: dict = {}  # the curves, by metric and by the set's prefix
        for name, values in frame.set_index("step").items():
            prefix = max(filter(name.startswith, labels), key=len)
            panels.setdefault(name.removeprefix(prefix), {})[prefix] = values.dropna()
        figure = new_grid(len(panels), _PANELS_PER_ROW, 4.2, 3.2)
        for axes, (metric, curves) in zip(figure.axes, panels.items(), strict=True):
            axes.set_xlabel("step")
            for prefix, points in curves.items():
                axes.plot(
                    points,
                    label=labels[prefix],
                    color=f"C{list(labels).index(prefix)}",
                    marker="." if len(points) <= 30 else None,
                )
            axes.set_title(metric, parse_math=False)
            axes.locator_params("x", nbins=5, integer=True)
            axes.grid(alpha=0.3)
            axes.legend()
        return figure
