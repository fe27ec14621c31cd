"""One dataset's rows, or those in one of its buckets, going through their epochs.

What is *left* of an order is an ascending array: the positions that a shuffle of turns has passed
over for now, and last the one from which all are unread.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdata._core.fingerprint import array_digest
from jaxdata._core.rows import Rows, search
from jaxdata._core.stream.order import Blocks, make_order
from jaxdata._core.stream.phases.lineage import Lineage, lineage
from jaxdata._core.stream.sampling.weights import Quotas
from jaxdata._core.view import View


def _rank(left: np.ndarray, positions: Any) -> Any:
    """How many of the positions that are left lie before each of these."""
    return left[:-1].searchsorted(positions) + np.maximum(positions - left[-1], 0)


def _nth(left: np.ndarray, ranks: Any) -> Any:
    """The inverse of `_rank`."""
    return left.take(ranks, mode="clip") + np.maximum(ranks + 1 - len(left), 0)


@dataclasses.dataclass(eq=False)
class Member:
    """A dataset in a stream.

    Attributes:
        name: Its name in a mix.
        share: Its share of the mix.
        totals: Its cumulative row weights.
        edges: The lengths of its buckets.
    """

    view: View
    name: Any = None
    share: float = 1.0
    totals: np.ndarray | None = None
    edges: dict[str, list[int]] | None = None

    @functools.cached_property
    def weights_digest(self) -> str | None:
        return None if self.totals is None else array_digest(self.totals)

    @functools.cached_property
    def lineage(self) -> Lineage:
        return lineage(self.view)


class Part:
    """A leaf of a mixture, or the whole order of a plain stream.

    Attributes:
        chosen: Its rows of the member's view.
        turns: What was left of its turns in the mixture when the phase began.
        left: What was left of `order` then. The nth of `turns` reads the nth of these.
    """

    turns = left = np.zeros(1, np.int64)

    def __init__(
        self, member: Member, key: int, shuffle: bool | Blocks, chosen: Rows | None = None
    ) -> None:
        totals = member.totals
        if chosen is None:
            chosen = range(len(member.view.rows))
        elif totals is not None:
            totals = np.append(0, np.diff(totals)[chosen].cumsum())
        self.member, self.chosen, self.length = member, chosen, len(chosen)
        self.shuffle, self.order = shuffle, make_order(self.length, key, shuffle)
        self.quotas = None if totals is None else Quotas(totals, key)

    def own(self, turns: Any) -> Any:
        """The positions of `order` that these turns read."""
        if turns.min() >= self.turns[-1] + len(self.left):  # past both sets of gaps
            return turns + (self.read_count() - self.turns[-1] + len(self.turns) - 1)
        return _nth(self.left, _rank(self.turns, turns))

    def turns_of(self, own: Any) -> Any:
        """The inverse of `own`."""
        return _nth(self.turns, _rank(self.left, own))

    def read_count(self) -> int:
        """How many positions were read before `left`."""
        return int(self.left[-1]) + 1 - len(self.left)

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return self.rows_at(self.own(positions))

    def rows_at(self, own: np.ndarray) -> np.ndarray:
        """The rows at positions of `order`."""
        rows = self.order.rows(own)
        return self.quotas.rows(own // self.length, rows) if self.quotas else rows

    def parts(self, positions: np.ndarray) -> Iterator[tuple]:
        yield self, 0, np.arange(len(positions)), self.own(positions)

    def leaves(self) -> list["Part"]:
        return [self]

    def map_parts(self, left: np.ndarray, change: Callable[["Part", np.ndarray], "Part"]) -> "Part":
        return change(self, left)

    def at(self, turns: np.ndarray) -> "Part":
        """This part when only these turns are left."""
        part, own = copy.copy(self), self.own(turns)
        part.turns, part.left = turns, np.append(own, self.left[self.left > own[-1]])
        return part

    def positions(self, member: Member, rows: np.ndarray, stop: int) -> Iterator[int]:
        """The turns that read some rows of a member: all those before `stop`, and a few more."""
        if member is not self.member:
            return
        found, present = search(self.chosen, rows)
        last = self.own(np.array(stop))
        epochs = np.arange(self.left[0] // self.length, last // self.length + 1)
        for row in found[present].tolist():
            draws = self.quotas.draws(epochs, row) if self.quotas else [[row]] * len(epochs)
            for epoch, some in zip(epochs.tolist(), draws, strict=True):
                for own in (self.order.position(epoch, draw) for draw in some):
                    if own > self.left[-1] or own in self.left:
                        yield int(self.turns_of(own))
