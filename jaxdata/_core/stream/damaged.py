"""`damaged="replace"`: giving the slot of a row that can't be decoded to another."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxdata._core.errors import DataError, FileAccessError, log
from jaxdata._core.fields import Batch
from jaxdata._core.rows import as_indices
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.stream.order import derive_key

if TYPE_CHECKING:
    from jaxdata._core.stream.plan import Plan

_ATTEMPTS = 16


def read_replacing(read: Callable[..., Batch], plan: "Plan", step: int, slots: np.ndarray) -> Batch:
    """`read(plan, step, slots, their rows)`, with damaged rows replaced if the plan says so."""
    view = plan.rows_at(step, slots)
    try:
        return read(plan, step, slots, view)
    except DataError:
        if plan.damaged != "replace":
            raise
    for i, position in enumerate(slots + plan.position(step)):
        for attempt in range(_ATTEMPTS):
            one = view.take(range(i, i + 1))
            # A row that decodes, but does not suit the batch or the transform, is not damaged.
            fault = _fault(read, plan, step, slots[[i]], one) and _fault(
                one.read, range(1), ANY_SHAPE
            )
            if not fault:
                break
            note_fault(plan, int(view.rows[i]), fault)
            # Any position of the same part keeps the slot's dataset and bucket, and the weights.
            ((part, start, _, _),) = plan.order.parts(np.array([position]))
            anywhere = derive_key("replace", plan.seed, int(position), attempt) >> 24
            row = start + part.rows_at(np.array([anywhere]))
            as_indices(view.rows)[i] = plan.view_of(row).rows[0]
    return read(plan, step, slots, view)


def _fault(read: Callable[..., Batch], *args: object) -> str:
    try:
        read(*args)
    except FileAccessError:
        raise
    except DataError as error:
        return str(error)
    return ""


def note_fault(plan: "Plan", row: int, fault: str) -> None:
    """Log a damaged row the first time that it is met, and raise if there are too many."""
    if plan.faults.setdefault(row, fault) is fault:  # atomic, as threads meet faults too
        log.warning("Replacing a damaged row: %s", fault)
    if len(plan.faults) * 100 > len(plan.view):
        raise DataError(
            f"{len(plan.faults):,} of {len(plan.view):,} rows are damaged so far, more than "
            f'the 1% that damaged="replace" allows. Repair the data, or leave them out with '
            f"dataset.drop_damaged(). The latest is {fault}"
        )
