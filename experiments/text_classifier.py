"""A text classifier on length buckets, which pad each batch only as far as it needs.

    python experiments/text_classifier.py --dataset imdb_reviews --field text

Without --dataset it tells which of four packages a paragraph of a docstring is from.
"""

import argparse
import importlib
import inspect
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx

import jaxdata as jd
from jaxdata import preprocess as pp

WORDS = 1 << 14
BUCKETS = {"tokens": [16, 48, 256]}


def docstrings() -> jd.Dataset:
    """Distinct paragraphs of docstrings, with their package and the name that they describe."""
    rows = [
        (paragraph.encode(), package, name)
        for package in ("numpy.fft", "numpy.linalg", "optax.losses", "sklearn.metrics")
        for name, value in vars(importlib.import_module(package)).items()
        if name[0] != "_" and callable(value)
        for paragraph in (inspect.getdoc(value) or "").split("\n\n")
    ]
    table = pd.DataFrame(rows, columns=["text", "label", "name"]).drop_duplicates("text")
    return jd.from_arrays(table.astype({"label": "category"}))


def word_ids(text: bytes) -> list[int]:
    """Hashed words, from 1 so that 0 is padding, after a mark that even empty text has."""
    words = re.findall(rb"\w+", text.lower())[: BUCKETS["tokens"][-1] - 1]
    return [1, *(2 + zlib.crc32(word) % (WORDS - 2) for word in words)]


class Classifier(nnx.Module):
    """A linear layer on the mean of the words' embeddings."""

    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.embed, self.head = nnx.Embed(WORDS, 16, rngs=rngs), nnx.Linear(16, classes, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """One row of logits per text."""
        return self.head(jnp.mean(self.embed(tokens), 1, where=tokens[..., None] > 0))


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Return the test accuracy, and that of always answering the commonest class."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--dataset", help="a TFDS name, with a train and a test split")
    parser.add_argument("--field", default="text", help="its text")
    parser.add_argument("--steps", type=int, default=1000, help="to train for")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="200 steps")
    if parser.parse_args(argv).quick:
        parser.set_defaults(steps=200)
    args = parser.parse_args(argv)

    if args.dataset:
        parts = jd.load(args.dataset, split=["train", "test"], fields=[args.field, "label"])
    else:
        parts = docstrings().split([0.8, 0.2], args.seed, "label", group="name")

    def tokenize(batch: dict) -> dict:
        return {"tokens": [word_ids(text) for text in batch[args.field]], "label": batch["label"]}

    spec = {"tokens": jd.Field((None,), np.int32)}
    train, test = (part.map(tokenize, spec=spec, batched=True).cache() for part in parts)
    model = Classifier(train.spec["label"].num_classes, nnx.Rngs(args.seed))
    prepare = pp.rename({"tokens": "X", "label": "y"})
    stream = train.stream(32, seed=args.seed, buckets=BUCKETS)
    jd.fit(model, optax.adam(1e-2), stream, steps=args.steps, preprocess=prepare)
    accuracy = jd.evaluate(model, test, preprocess=prepare, buckets=BUCKETS)["accuracy"]
    baseline = float(np.mean(test.column("label") == np.bincount(train.column("label")).argmax()))
    print(f"test accuracy {accuracy:.3f}; the commonest class gives {baseline:.3f}")
    return {"accuracy": accuracy, "baseline": baseline}


if __name__ == "__main__":
    main()
