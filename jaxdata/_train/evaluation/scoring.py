"""The exact mean of a loss and its metrics, over a pass whose function is `per_example`."""

import collections
import functools

import jax
import numpy as np
from flax import nnx

from jaxdata._core.view import View
from jaxdata._device.dtypes import device_fields
from jaxdata._train.classes import has_named_labels
from jaxdata._train.evaluation.one_pass import OnePass
from jaxdata._train.metrics import MINUS, PLAIN, check_signs
from jaxdata._train.step import modes
from jaxdata._train.step.batches import preprocessed
from jaxdata._train.step.objective import (
    COUNT,
    check_not_negative,
    label_fault,
    with_mask,
)


def score(
    scorer: OnePass, model: nnx.Module, *, trial: bool = False
) -> tuple[dict[str, float], int]:
    """Each metric's mean over the rows that count, and how many those are.

    A `trial` stops after the first batch that has such a row.
    """
    totals = collections.defaultdict(float, loss=0.0)
    items = scored = 0
    for view, rows, (columns, mask) in scorer.outputs(model):
        check_not_negative(columns, COUNT)
        counts = (mask * columns.pop(COUNT, 1.0)).astype(np.float64)
        items, scored = items + counts.sum(), scored + mask.sum()
        was_finite = np.isfinite(totals["loss"])
        for name, column in columns.items():
            totals[name] += (np.where(counts, column, 0) * counts).sum()
        if was_finite and not np.isfinite(totals["loss"]):
            _blame_labels(scorer, model, view, rows)
        if trial and items:
            break
    if not items:
        raise ValueError(
            f"None of the {len(scorer.dataset):,} rows can be scored: every label is -1, as in "
            "test splits whose labels are withheld. Use a labelled split, or jaxdata.predict."
        )
    plain, minus = totals.pop(PLAIN, 1), totals.pop(MINUS, 0)
    if not (trial or has_named_labels(scorer.alignment.names, scorer.dataset.spec)):
        check_signs(plain, minus + len(scorer.dataset) - scored)
    return {name: float(total / items) for name, total in totals.items()}, scored


def _blame_labels(scorer: OnePass, model: nnx.Module, view: View, rows: range) -> None:
    """Raise if a label is why the loss of these rows is not finite."""
    model, real = modes.for_evaluation(nnx.clone(model)), np.ones(len(rows), bool)
    fault = label_fault(
        scorer.alignment(device_fields(view.read(rows))),
        functools.partial(preprocessed, scorer.preprocess),
        lambda batch: scorer.function(model, with_mask(batch, real), jax.random.key(0)),
    )
    if fault:
        where = f"rows {rows[0]} to {rows[-1]}"
        if scorer.buckets:
            where = f"a bucket's batch from {view.locate(rows[0])} to {view.locate(rows[-1])}"
        raise ValueError(f"In {where}: {fault}")
