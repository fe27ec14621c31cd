"""Training on JAX's default device, fed by each loader. The data is random, in CIFAR-10's shape."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import optax
from flax import nnx

import jaxdata as jd
from benchmarks import peers, training

_ROWS = 50_000


def _arrays() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (_ROWS, 32, 32, 3), np.uint8)
    return {"image": images, "label": rng.integers(0, 10, _ROWS)}


def _model(name: str) -> nnx.Module:
    if name == "mlp":
        return jd.models.MLP(3072, 10, rngs=nnx.Rngs(0))
    return jd.models.CNN((32, 32, 3), 10, rngs=nnx.Rngs(0))


def _batches(loader: str) -> Iterable[Any]:
    arrays = _arrays()
    if loader == "tf.data":
        from benchmarks import tf_data

        return iter(tf_data.from_memory(arrays, 128))
    if loader == "Grain":
        rows = [{name: values[i] for name, values in arrays.items()} for i in range(_ROWS)]
        return iter(peers.grain_batches(rows, None, 0, 0))
    if loader == "PyTorch":
        return peers.torch_batches(*arrays.values())
    return jd.from_arrays(arrays).stream(128)


def fit(_: Path, model: str, loader: str = "jaxdata", **switches: Any) -> dict[str, float]:
    """`fit` on a loader's batches, so that only the input differs."""
    network, batches, results = _model(model), _batches(loader), []
    options = {"preprocess": jd.preprocess.preprocess_batch, "donate": True, **switches}

    def run(steps: int) -> None:
        results.append(
            jd.fit(network, optax.adam(1e-3), batches, steps=steps, progress=False, **options)
        )

    training.rate(run)
    return {"rate": results[-1].examples_per_second, "input_wait": results[-1].input_wait}


def bare(_: Path, model: str) -> dict[str, float]:
    """The compiled step alone, on one constant batch."""
    return training.bare_rate(_model(model), {k: v[:128] for k, v in _arrays().items()})
