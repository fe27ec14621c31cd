"""An LSTM forecaster on windows of many CSV files.

    python experiments/lstm.py --files "runs/*.csv" --inputs drive level --target level

Windows from one file overlap, so a split by window would leak. The split is by file, and the
scaling comes from the training files alone. Without --files it writes simulated recordings.
"""

import argparse
import glob
import os
import tempfile

import jax
import numpy as np
import optax
import pandas as pd
from flax import nnx

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp


def simulate(folder: str, files: int) -> str:
    """Write noisy recordings of a driven, damped oscillator, and return their pattern."""
    rng = np.random.default_rng(0)
    for i in range(files):
        drive, level = rng.normal(size=rng.integers(150, 250)), [0.0, 0.0]
        for force in drive[1:-1]:
            level.append(1.5 * level[-1] - 0.8 * level[-2] + 0.5 * np.tanh(force))
        table = pd.DataFrame({"drive": drive, "level": rng.normal(level, 0.1)})
        table.to_csv(f"{folder}/run{i:03}.csv", index=False)
    return f"{folder}/*.csv"


def recording(path: str, inputs: list[str], target: str, length: int) -> dict:
    """One file's inputs and target, as sequences."""
    columns = jd.from_csv(path, fields=sorted({*inputs, target})).to_arrays()
    for name, column in columns.items():
        if column.dtype == object or not np.isfinite(column).all():
            raise jd.DataError(f"{path}: {name!r} has text or gaps. Fill it, or leave it out.")
    if len(columns[target]) <= length:
        raise jd.DataError(f"{path} is too short for --window {length}. Lower it.")
    rows = np.stack([columns[name] for name in inputs], axis=-1, dtype=np.float32)
    return {"rows": {"inputs": rows, "target": columns[target].astype(np.float32)}}


class Forecaster(nnx.Module):
    """An LSTM and a linear read-out of its last state."""

    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.lstm = nnx.RNN(nnx.OptimizedLSTMCell(inputs, width, rngs=rngs), rngs=rngs)
        self.head = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        """One forecast per window."""
        return self.head(self.lstm(x)[:, -1])


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Return the test error, and that of always forecasting the training mean."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--files", help="a folder or glob of CSV files, one recording each")
    parser.add_argument("--inputs", nargs="+", default=["drive", "level"], help="columns to read")
    parser.add_argument("--target", default="level", help="column to forecast")
    parser.add_argument("--window", type=int, default=16, help="rows read for a forecast")
    parser.add_argument("--steps", type=int, default=2000, help="to train for")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="10 files and 150 steps")
    if parser.parse_args(argv).quick:
        parser.set_defaults(steps=150)
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as folder:
        files = args.files or simulate(folder, 10 if args.quick else 100)
        paths = sorted(glob.glob(f"{files}/*.csv" if os.path.isdir(files) else files))
        if len(paths) < 10:
            parser.error(f"A 7:1:2 split by file needs 10 files; {args.files} has {len(paths)}.")
        runs = jd.from_generator(recording(p, args.inputs, args.target, args.window) for p in paths)
    # The rows before each row, and its target. No window spans two files.
    forecast = {"X": ("rows/inputs", range(-args.window, 0)), "y": ("rows/target", 0)}
    train, validation, test = (
        part.explode("rows").windows(forecast).select("X", "y")
        for part in runs.split([0.7, 0.1, 0.2], seed=args.seed)
    )

    X, y = train.column("X"), train.column("y")
    prepare = pp.chain(
        pp.standardize(X.mean((0, 1)), X.std((0, 1))), pp.standardize(y.mean(), y.std(), "y")
    )
    model = Forecaster(len(args.inputs), 32, nnx.Rngs(args.seed))
    jd.fit(
        model,
        optax.adam(optax.cosine_decay_schedule(1e-2, args.steps)),
        train.stream(64, seed=args.seed),
        steps=args.steps,
        preprocess=prepare,
        loss=losses.squared_error,
        validation=validation,
    )
    scaled = jd.evaluate(model, test, preprocess=prepare, loss=losses.squared_error)["loss"]
    rmse = float(np.sqrt(scaled) * y.std())
    baseline = float(np.sqrt(np.mean((test.column("y") - y.mean()) ** 2)))
    print(f"test RMSE {rmse:.3f}; forecasting the mean gives {baseline:.3f}")
    return {"rmse": rmse, "baseline": baseline}


if __name__ == "__main__":
    main()
