"""One class cut to 1%: plain training, class weights in a custom step, and balanced batches.

python experiments/imbalanced.py fashion_mnist

That keeps 60 of the 6,000 dresses, trains an MLP for 2,000 steps in each way, and scores the whole
test set:

    method                                                 recall of dresses   accuracy
    plain                                                  0.061               0.7974
    class weights: pp.class_weight(train.class_weights())  0.805               0.8595
    balanced batches: jd.mix(train.groups("label"), 128)   0.584               0.8488
"""

import argparse
import math

import jax
import numpy as np
import optax
from flax import nnx

import jaxdata as jd
from jaxdata import models
from jaxdata import preprocess as pp


def weighted_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: dict, key: jax.Array) -> dict:
    """A hand-written step. `class_weight` has put each row's weight in `_weight`."""

    def objective(model: nnx.Module) -> jax.Array:
        each = optax.softmax_cross_entropy_with_integer_labels(model(batch["X"]), batch["y"])
        return (batch["_weight"] * each).mean()

    loss, grads = nnx.value_and_grad(objective)(model)
    optimizer.update(model, grads)
    return {"loss": loss}


def main(argv: list[str] | None = None) -> dict[str, dict[str, float]]:
    """Return each method's recall of the rare class, and its accuracy, on the whole test set."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("dataset", nargs="?", default="fashion_mnist", help="a TFDS name")
    parser.add_argument("--rare", type=int, default=3, help="the class to cut")
    parser.add_argument("--keep", type=float, default=0.01, help="the share of it to keep")
    parser.add_argument("--steps", type=int, default=2000, help="to train for")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="a few seconds on the 8x8 digits")
    if parser.parse_args(argv).quick:
        parser.set_defaults(dataset="digits", keep=0.03, steps=100)
    args = parser.parse_args(argv)

    train, test = jd.load(args.dataset, split=["train", "test"], fields=["image", "label"])
    rare_rows = np.flatnonzero(train.column("label") == args.rare)
    dropped = rare_rows[math.ceil(args.keep * len(rare_rows)) :]
    train = train[np.delete(np.arange(len(train)), dropped)]
    groups = train.groups("label")

    weighted = pp.chain(pp.preprocess_batch, pp.class_weight(train.class_weights()))
    methods = {
        "plain": (train.stream(128, seed=args.seed), pp.preprocess_batch, None),
        "class weights": (train.stream(128, seed=args.seed), weighted, weighted_step),
        "balanced batches": (jd.mix(groups, 128, seed=args.seed), pp.preprocess_batch, None),
    }
    pixels, classes = math.prod(train.spec["image"].shape), train.spec["label"].num_classes
    labels, results = test.column("label"), {}
    for name, (stream, prepare, step) in methods.items():
        model = models.MLP(pixels, classes, hidden=(128,), rngs=nnx.Rngs(args.seed))
        optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, args.steps))
        jd.fit(model, optimizer, stream, steps=args.steps, preprocess=prepare, train_step=step)
        right = jd.predict(model, test, preprocess=pp.preprocess_batch).argmax(-1) == labels
        recall, accuracy = float(right[labels == args.rare].mean()), float(right.mean())
        results[name] = {"recall": recall, "accuracy": accuracy}
        print(f"{name}: recall of class {args.rare} {recall:.3f}, accuracy {accuracy:.4f}")

    # To choose the class as you go, keep a stream for each. Here: the one the model knows least.
    streams = {label: group.stream(32, seed=args.seed) for label, group in groups.items()}
    scores = {k: jd.evaluate(model, v, preprocess=pp.preprocess_batch) for k, v in groups.items()}
    worst = min(streams, key=lambda label: scores[label]["accuracy"])
    print(f"a batch of class {worst} holds the labels {np.unique(next(streams[worst])['label'])}")
    return results


if __name__ == "__main__":
    main()
