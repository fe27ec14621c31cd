"""Iris from arrays, and logistic regression checked against scikit-learn.

python experiments/iris.py

The MLP is tested on 45 rows. On 2,000 synthetic rows, the logistic regression's coefficients come
within 1e-6 of scikit-learn's.
"""

import argparse

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import jaxdata as jd
from jaxdata import losses, models
from jaxdata import preprocess as pp


def iris(steps: int, seed: int) -> float:
    """A small MLP's accuracy on 30% of the flowers."""
    X, y = load_iris(return_X_y=True)
    train, test = jd.from_arrays({"X": X, "y": y}).split([0.7, 0.3], seed=seed, stratify="y")
    features = train.column("X")
    prepare = pp.standardize(features.mean(0), features.std(0))
    model = models.MLP(4, 3, hidden=(16,), rngs=nnx.Rngs(seed))
    jd.fit(model, optax.adam(1e-2), train.stream(32, seed=seed), steps=steps, preprocess=prepare)
    return jd.evaluate(model, test, preprocess=prepare)["accuracy"]


def logistic_regression(steps: int, seed: int) -> float:
    """The largest difference between our coefficients and scikit-learn's."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2000, 5))
    y = (X @ [2, -1, 0.5, 0, 1] - 0.5 + rng.logistic(size=len(X)) > 0).astype(int)
    model = models.MLP(5, 1, hidden=(), rngs=nnx.Rngs(seed))
    # With every row in each batch, both solve the same convex problem.
    stream = jd.from_arrays({"X": X, "y": y}).stream(len(X), seed=seed)
    jd.fit(model, optax.sgd(2.0), stream, steps=steps, loss=losses.binary_cross_entropy)
    reference = LogisticRegression(C=np.inf, tol=1e-10).fit(X, y)
    ours = np.append(model.head.kernel[...], model.head.bias[...])
    return float(np.abs(ours - np.append(reference.coef_, reference.intercept_)).max())


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Run both, and return their results."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=500, help="to train for")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="fewer steps")
    if parser.parse_args(argv).quick:
        parser.set_defaults(steps=200)
    args = parser.parse_args(argv)
    accuracy, gap = iris(args.steps, args.seed), logistic_regression(args.steps, args.seed)
    print(f"iris: test accuracy {accuracy:.4f}")
    print(f"logistic regression: coefficients within {gap:.1e} of scikit-learn's")
    return {"accuracy": accuracy, "coefficient_gap": gap}


if __name__ == "__main__":
    main()
