"""Following rows back to where they are stored, to see which of them are the same."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._core.rows import Rows, as_indices, distinct
from jaxdata._core.transforms.windows import Windows
from jaxdata._core.view import View
from jaxdata._core.wrapper import Reindexed, Wrapper


def stored_rows(views: list[View], stop: Callable[[Reindexed], Any]) -> dict[Any, list[Rows]]:
    """The rows that these are made from, by their origin. The list of views is used up.

    Where `stop` gives a key for a pack, an explode or windows, that counts as their origin.
    """
    found = collections.defaultdict(list)
    while views:
        view = views.pop()
        source, rows = view.source, view.rows
        if not len(rows):
            continue
        if not isinstance(source, Wrapper):
            for origin, held in source.origins(rows):
                found[origin].append(held)
        elif not isinstance(source, Reindexed):
            views += source.inputs(rows, ())
        elif key := stop(source):
            found[key].append(rows)
        else:
            views.append(source.view.take(source.own_rows(rows)))
    return found


def check_splittable(views: list[View]) -> None:
    """Refuse rows that share data, as a random split would put it in several parts."""
    beneath = []
    for origin, parts in stored_rows(views, lambda source: source).items():
        rows = np.concatenate([*map(as_indices, parts)]) if parts[1:] else parts[0]
        if len(distinct(rows)) < len(rows):
            raise ValueError(
                "Some rows occur more than once, so a random split would put a row and its repeat "
                "in different parts. Split first, and repeat only the training rows; or name a "
                "field that a row shares with its repeats, as in split(..., group='id')."
            )
        if isinstance(origin, Windows) and origin.overlap(rows):
            raise ValueError(
                "These windows overlap, so a random split would show one part's values in the "
                "other's windows. Cut the series first: ds[:n].windows(...) and "
                "ds[n:].windows(...); or keep episodes whole with split(..., group='episode')."
            )
        if isinstance(origin, Reindexed):
            beneath.append(origin.view)
    if beneath:
        check_splittable(beneath)
