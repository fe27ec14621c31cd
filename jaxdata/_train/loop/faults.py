"""Saying why a run has failed."""

import jax
import numpy as np

from jaxdata._core.errors import listing
from jaxdata._train.job import Job
from jaxdata._train.loop.feed import Feed


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device, or its compiler, found no room. XLA says so only in the message."""
    return "RESOURCE_EXHAUSTED" in str(error)


def explain(job: Job, feed: Feed, step: int, loss: float | None, kept: str) -> Exception:
    """The error for a `loss` that is not finite, or without one for such a parameter."""
    if loss is None:
        return FloatingPointError(
            f"A parameter is no longer finite after step {step}. Look for a gradient that is "
            f"undefined, such as that of sqrt at 0, or lower the learning rate.{kept}"
        )
    advice = "Lower the learning rate, clip the gradients, or scale the inputs."
    if job.placement.hosts > 1:  # no host has the whole batch to look into
        advice += " Check too that every label is within the model's classes."
    else:
        batch = feed.batch_at(step)
        with jax.transfer_guard("allow"):
            key = jax.random.fold_in(jax.random.key(job.seed), step)
        if fault := job.step.label_fault(job.objects, batch, key):
            return ValueError(f"At step {step}: {fault}{kept}")
        if fields := [name for name, values in batch.items() if not np.isfinite(values).all()]:
            advice = f"In that batch {listing(fields)} holds NaN or infinity; fill or drop it."
    return FloatingPointError(f"The loss is {loss} at step {step}. {advice}{kept}")
