"""A bigram model over made-up documents, which keeps a tape of the tokens it was trained on."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp
from tests.train.job import Tape

VOCABULARY, LENGTH, BATCH, STEPS = 11, 12, 4, 24
BUCKETS = {"tokens": [3, 6, 12]}
TASK = {"preprocess": pp.next_token(), "loss": losses.token_cross_entropy}


class Bigram(nnx.Module):
    def __init__(self):
        self.table = nnx.Embed(VOCABULARY, VOCABULARY, rngs=nnx.Rngs(0))
        self.steps = Tape(jnp.zeros((), jnp.int32))
        self.seen = Tape(jnp.zeros((STEPS, BATCH, LENGTH), jnp.int32))

    def __call__(self, tokens, segment_ids=None, positions=None):
        return self.table(tokens)


def documents(seed=0, count=37):
    """Token 0, which is also the padding, is among the real ones."""
    rng = np.random.default_rng(seed)
    return [rng.integers(VOCABULARY, size=n) for n in rng.integers(1, LENGTH + 1, count)]


def data(seed=0):
    return jd.from_arrays({"tokens": documents(seed)})


def mean_per_token(model, texts):
    """The loss by NumPy, one pair of tokens at a time."""
    table = np.array(model.table.embedding[...], np.float64)
    log_p = table - np.log(np.exp(table).sum(1, keepdims=True))
    return -np.mean([log_p[a, b] for text in texts for a, b in itertools.pairwise(text)])


def packed_mixture():
    parts = [data(0).pack({"tokens": LENGTH}), data(1).pack({"tokens": LENGTH}, "concatenate")]
    return jd.mix(parts, BATCH, weights=[2, 1], seed=3)


def taping_loss(model, batch, key):
    model.seen[...] = model.seen[...].at[model.steps[...]].set(batch["X"])
    model.steps[...] += 1
    return losses.token_cross_entropy(model, batch)


def train(model, stream, **options):
    options = {"steps": STEPS, "log_every": 4, "progress": False} | TASK | options
    return jd.fit(model, optax.adam(0.1), stream, **options)


def regrouped(batch, rng):
    """Twice the rows, in an order that crosses hosts."""
    return {name: rng.permutation(np.tile(rows, (2, 1))) for name, rows in batch.items()}
