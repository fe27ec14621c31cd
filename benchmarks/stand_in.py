"""An accelerator's stand-in: a step on the CPU that only waits, and so leaves the cores free."""

import ctypes
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxdata as jd
from benchmarks import jobs, worker

jax.config.update("jax_platforms", "cpu")
_SECONDS = 10


def fit(data: Path, job: str, rate: str, loader: str) -> dict[str, float]:
    """`fit` with a step that takes `rate` examples a second, or that share of our loader's rate."""
    speed = float(rate.removesuffix("x"))
    if rate.endswith("x"):
        stream, size = jobs.batches(data, job, "jaxdata", small=False)
        with stream:
            worker.rate(stream, size, 1.5)
            speed *= worker.rate(stream, size, 5)
    batches, size = jobs.batches(data, job, loader, small=False)

    # A Python callback would make the step run on the calling thread. A custom call is dispatched
    # and waited for like an accelerator's work, if the program has some arithmetic besides.
    wait = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(
        lambda output, inputs: time.sleep(size / speed)
    )
    jax.ffi.register_ffi_target("wait", jax.ffi.pycapsule(wait), api_version=0)
    model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    call = jax.ffi.ffi_call(
        "wait", model.kernel[...], custom_call_api_version=1, input_output_aliases={0: 0}
    )

    def step(model: nnx.Linear, optimizer: Any, batch: Any, key: Any) -> dict[str, jax.Array]:
        touched = sum(jnp.ravel(values)[0] for values in batch.values())
        model.kernel[...] = call(jnp.tanh(model(model.kernel[...]) + touched))
        return {"loss": model.kernel[0, 0]}

    steps = max(4, int(_SECONDS * speed / size))
    options = {"train_step": step, "resident": False, "progress": False}
    result = jd.fit(model, optax.sgd(0), batches, steps=steps, **options)
    reached = result.examples_per_second * size / len(next(iter(next(iter(batches)).values())))
    return {"rate": reached, "input_wait": result.input_wait, "share": reached / speed}
