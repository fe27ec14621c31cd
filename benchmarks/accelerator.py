"""Training on JAX's default device, fed by each loader. On a CPU the batches are small."""

import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdata as jd
from benchmarks import jobs, training
from jaxdata import preprocess as pp

_ON_CPU = jax.default_backend() == "cpu"
_DTYPE = jnp.float32 if _ON_CPU else jnp.bfloat16
_ADAM = optax.adam(1e-4)


class _Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first, self.second = nnx.LayerNorm(768, rngs=rngs), nnx.LayerNorm(768, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(12, 768, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(768, 3072, rngs=rngs), nnx.Linear(3072, 768, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = x + self.attention(self.first(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.second(x))))


class GPT2(nnx.Module):
    """GPT-2's smallest shape, of 124 million weights, attending within segments."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens, self.positions = (nnx.Embed(n, 768, rngs=rngs) for n in (50257, 1024))
        self.blocks = nnx.List(_Block(rngs) for _ in range(12))
        self.norm = nnx.LayerNorm(768, rngs=rngs)
        self.set_attributes(dtype=_DTYPE)

    def __call__(self, tokens: jax.Array, segment_ids: jax.Array, positions: jax.Array) -> Any:
        """Logits for the token after each."""
        mask = jnp.tril(segment_ids[:, None, :, None] == segment_ids[:, None, None, :])
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, mask)
        return self.tokens.attend(self.norm(x))


def _task(job: str) -> tuple[nnx.Module, dict[str, Any]]:
    """A job's model, and its preprocessing and loss."""
    rngs = nnx.Rngs(0)
    if job == "gpt2":
        return GPT2(rngs), {"preprocess": pp.next_token(), "loss": jd.losses.token_cross_entropy}
    options = {"preprocess": pp.preprocess_batch, "loss": jd.losses.cross_entropy}
    if job == "mlp":
        return jd.models.MLP(3072, 10, rngs=rngs), options
    if job == "cnn":
        return jd.models.CNN((32, 32, 3), 10, rngs=rngs), options
    return jd.models.ResNet(1000, depth=int(job[-2:]), dtype=_DTYPE, rngs=rngs), options


def fit(data: Path, job: str, loader: str = "jaxdata", **switches: Any) -> dict[str, float]:
    """`fit` on a loader's batches, so that only the input differs."""
    batches, size = jobs.batches(data, job, loader, _ON_CPU)
    (model, options), results = _task(job), []

    def run(steps: int) -> None:
        results.append(
            jd.fit(model, _ADAM, batches, steps=steps, progress=False, **options, **switches)
        )

    training.rate(run)
    tokens = size / len(next(iter(next(iter(batches)).values())))
    return {"rate": results[-1].examples_per_second * tokens, "input_wait": results[-1].input_wait}


def bare(data: Path, job: str) -> dict[str, float]:
    """The compiled step alone, with donated state, on one prepared batch that stays put."""
    batches, size = jobs.batches(data, job, "jaxdata", _ON_CPU)
    model, options = _task(job)
    batch = jax.device_put(options["preprocess"](next(iter(batches))))
    return training.bare_rate(model, lambda m, b: options["loss"](m, b)[0].mean(), batch, size)


def resume(data: Path) -> dict[str, float]:
    """How many weights differ between an unbroken run and one that was stopped halfway."""

    def train(steps: int, **checkpoints: Any) -> np.ndarray:
        stream, _ = jobs.batches(data, "resnet18", "jaxdata", _ON_CPU)
        model, options = _task("resnet18")
        jd.fit(model, _ADAM, stream, steps=steps, progress=False, **options, **checkpoints)
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(nnx.state(model))])

    unbroken = train(8)
    with tempfile.TemporaryDirectory() as folder:
        train(4, checkpoint_dir=folder)
        began = time.perf_counter()
        resumed = train(8, checkpoint_dir=folder)
    return {"differing": int((unbroken != resumed).sum()), "seconds": time.perf_counter() - began}
