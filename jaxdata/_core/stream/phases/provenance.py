"""Which rows are in a step, and which steps hold a row. Both come from the order alone."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata._core.errors import unknown
from jaxdata._core.rows import as_indices, pick
from jaxdata._core.stream.phases.phase import Phase, by_member
from jaxdata._core.stream.plan import Plan
from jaxdata._core.transforms.pack import Packed
from jaxdata._core.view import View
from jaxdata._core.wrapper import innermost

if TYPE_CHECKING:
    import pandas as pd


def _documents(view: View, rows: Any) -> tuple[View, np.ndarray, np.ndarray]:
    """The view that was packed; and for each document of these rows, which has it, and its row.

    A row that is not packed is its own document.
    """
    inner, which = innermost(view.take(rows)), np.arange(len(rows))
    if not isinstance(inner.source, Packed):
        return view, which, rows
    segments = inner.source._segments(as_indices(inner.rows))
    return inner.source.view, which.repeat(segments.counts), segments.examples


def rows(plan: Plan, step: int) -> "pd.DataFrame":
    """See `Stream.rows`."""
    import pandas as pd

    lines = []
    for part, _, slots, own in plan.parts_at(step):
        view, which, found = _documents(part.member.view, pick(part.chosen, part.rows_at(own)))
        lines += [
            (slots[i], part.member.name, row, own[i] // part.length, str(view.locate(row)))
            for i, row in zip(which, found.tolist(), strict=True)
        ]
    lines.sort(key=lambda line: line[0])
    return pd.DataFrame(lines, columns=["slot", "dataset", "row", "epoch", "place"])


def _holding(view: View, row: int) -> tuple[np.ndarray, int]:
    """The rows of a view that are a row, or under `pack` hold some of it; and the rows' limit."""
    if not isinstance(innermost(view).source, Packed):
        return np.array([row]), len(view)
    documents, which, found = _documents(view, np.arange(len(view)))
    return which[found == row], len(documents.rows)


def steps(phases: Sequence[Phase], row: int, name: Any, stop: int) -> list[int]:
    """See `Stream.steps`."""
    named = {member.name: member for phase in phases for member in by_member(phase.plan.order)}
    if name not in named:
        raise ValueError(f"{unknown('dataset named', name, named)} Pass one of these as dataset=.")
    found, most = set(), 0
    for phase, end in zip(phases, [*(phase.start for phase in phases[1:]), stop], strict=True):
        plan, span = phase.plan, range(phase.start, min(end, stop))
        for part, last in zip(plan.order.leaves, phase.order_at(span.stop).leaves, strict=True):
            member = part.member
            if member.name == name or (
                name not in plan.weights and member.lineage.matches(named[name].lineage)
            ):
                holding, count = _holding(member.view, row)
                most = max(most, count)
                for own in part.find(holding, last.left[-1]):
                    step = plan.order.position(part, own) // plan.batch_size - plan.skipped
                    if step in span:
                        found.add(step)
    if row >= most:
        raise IndexError(f"Row {row} is outside this dataset of {most} rows.")
    return sorted(found)
