"""Saying why a run has failed."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxdata._core.errors import listing
from jaxdata._core.stream.stream import Stream
from jaxdata._train.job import Job
from jaxdata._train.loop.feed import Feed
from jaxdata._train.step import modes
from jaxdata._train.step.batches import Arrays
from jaxdata._train.step.objective import COUNT, check_not_negative, label_fault, per_example

_SHOWN_ROWS = 32


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device, or its compiler, found no room. XLA says so only in the message."""
    return "RESOURCE_EXHAUSTED" in str(error)


def explain(job: Job, feed: Feed, kept: str, step: int, loss: float | None = None) -> Exception:
    """The error for a `loss` that is not finite, or without one for such a parameter."""
    if loss is None:
        return FloatingPointError(
            f"A parameter is no longer finite after step {step}. Look for a gradient that is "
            f"undefined, such as that of sqrt at 0, or lower the learning rate.{kept}"
        )
    advice = "Lower the learning rate, clip the gradients, or scale the inputs."
    slots: Any = []
    if job.placement.hosts > 1:  # no host has the whole batch to look into
        advice += " Check too that every label is within the model's classes."
    else:
        batch = feed.batch_at(step)
        with jax.transfer_guard("allow"):
            key = jax.random.fold_in(jax.random.key(job.seed), step)
        if fault := _label_fault(job, batch, key):
            return ValueError(f"At step {step}: {fault}{kept}{_rows(job.stream, step, [])}")
        if fields := [name for name, values in batch.items() if not np.isfinite(values).all()]:
            advice = f"In that batch {listing(fields)} holds NaN or infinity; fill or drop it."
            slots = np.nonzero(~np.isfinite(batch[fields[0]]))[0]
    rows = _rows(job.stream, step, slots)
    return FloatingPointError(f"The loss is {loss} at step {step}. {advice}{kept}{rows}")


def _rows(stream: Any, step: int, slots: Any) -> str:
    """A table of the rows in these slots of a step's batch, or else of all its rows."""
    if not isinstance(stream, Stream):
        return ""
    rows = stream.rows(step)
    if len(slots) and not stream._phase_at(step)[0].plan.batch_transform:  # which may move rows
        rows = rows[rows.slot.isin(slots)]
    table = rows.dropna(axis=1).to_string(index=False, max_rows=_SHOWN_ROWS)
    return f"\nLook into these of stream.rows({step}):\n{table}"


def _label_fault(job: Job, batch: Arrays, key: Any) -> str | None:
    """What is wrong with the labels or weights of a batch whose loss was not finite."""
    step, objects = job.step, nnx.clone(job.objects)
    modes.for_training(*objects)

    def score(prepared: Arrays) -> None:
        check_not_negative(prepared, "_weight")
        if step.custom:
            step.custom(*objects, prepared, key)
        else:
            check_not_negative(per_example(step.loss, objects[0], prepared, key)[0], COUNT)

    return label_fault(batch, lambda batch: step.prepare(batch, key)[0], score)
