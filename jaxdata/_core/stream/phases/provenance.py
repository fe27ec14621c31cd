"""Which rows are in a step, and which steps hold a row. Both come from the order alone."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata._core.errors import unknown
from jaxdata._core.rows import as_indices, in_pieces, pick
from jaxdata._core.stream.phases.lineage import innermost
from jaxdata._core.stream.phases.phase import Phase
from jaxdata._core.stream.plan import Plan
from jaxdata._core.transforms.pack import Packed
from jaxdata._core.view import View

if TYPE_CHECKING:
    import pandas as pd

_SCANNED_ROWS = 1 << 16


def _documents(view: View, rows: np.ndarray) -> tuple[View, np.ndarray, np.ndarray]:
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
    for part, _, slots, own in plan.order.parts(plan.position(step) + np.arange(plan.batch_size)):
        view, which, found = _documents(part.member.view, pick(part.chosen, part.rows_at(own)))
        lines += [
            (slots[i], part.member.name, row, own[i] // part.length, str(view.locate(row)))
            for i, row in zip(which, found.tolist(), strict=True)
        ]
    lines.sort(key=lambda line: line[0])
    return pd.DataFrame(lines, columns=["slot", "dataset", "row", "epoch", "place"])


def _holding(view: View, row: int) -> np.ndarray:
    """The rows of a view that are a row, or under `pack` that hold some of it."""
    found = np.array([row])
    documents = _documents(view, found[:0])[0]
    if row >= len(documents.rows):
        raise IndexError(f"Row {row} is outside this dataset of {len(documents.rows)} rows.")
    if documents is view:
        return found
    holding = []
    for piece in map(as_indices, in_pieces(range(len(view.rows)), _SCANNED_ROWS)):
        _, which, found = _documents(view, piece)
        holding += [*piece[which[found == row]]]
    return np.array(holding, np.int64)


def steps(phases: Sequence[Phase], row: int, name: Any, stop: int) -> list[int]:
    """See `Stream.steps`."""
    by_name = [{member.name: member for member in phase.members} for phase in phases]
    named = [members[name] for members in by_name if name in members]
    if not named:
        names = dict.fromkeys(itertools.chain(*by_name))
        raise ValueError(f"{unknown('dataset named', name, names)} Pass one of these as dataset=.")
    found, ends = set(), [*(phase.start for phase in phases[1:]), stop]
    for phase, members, end in zip(phases, by_name, ends, strict=True):
        renamed = (m for m in members.values() if m.lineage.matches(named[0].lineage))
        member, plan = members.get(name) or next(renamed, None), phase.plan
        span = range(phase.start, min(end, stop))
        if member and span:
            held = _holding(member.view, row)
            for position in plan.order.positions(member, held, plan.position(span.stop)):
                if (step := position // plan.batch_size - plan.skipped) in span:
                    found.add(step)
    return sorted(found)
