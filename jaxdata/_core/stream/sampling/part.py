"""One dataset's rows, or those in one of its buckets, going through their epochs.

What is *left* of an order is an ascending array: the positions that a shuffle of turns has passed
over for now, and last the one from which all are unread.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._core.fingerprint import array_digest
from jaxdata._core.rows import Rows, search
from jaxdata._core.stream.order import Blocks, make_order
from jaxdata._core.stream.phases.lineage import Lineage, lineage
from jaxdata._core.stream.sampling.weights import Quotas
from jaxdata._core.view import View


def _transfer(positions: Any, source: np.ndarray, target: np.ndarray) -> Any:
    """For the nth of the positions that are left in `source`, the nth of those in `target`."""
    past = positions - source[-1]
    if past.min() >= len(target):  # beyond the gaps of both
        return past + (target[-1] + len(source) - len(target))
    ranks = source[:-1].searchsorted(positions) + past.clip(0)
    return target.take(ranks, mode="clip") + (ranks + 1 - len(target)).clip(0)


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
    """A leaf of a `Mixture`, whose methods it shares, or the whole order of a plain stream.

    Attributes:
        chosen: Its rows of the member's view.
        turns: What was left of its turns in the mixture when the phase began.
        left: What was left of `order` then. The nth of `turns` reads the nth of these.
    """

    turns = left = np.zeros(1, np.int64)
    reach = 0

    def __init__(
        self, member: Member, key: int, shuffle: bool | Blocks, chosen: Rows | None = None
    ) -> None:
        totals = member.totals
        if chosen is None:
            chosen = range(len(member.view))
        elif totals is not None:
            totals = np.append(0, np.diff(totals)[chosen].cumsum())
        self.member, self.chosen, self.length = member, chosen, len(chosen)
        self.shuffle, self.order = shuffle, make_order(member.view.take(chosen), key, shuffle)
        self.quotas = None if totals is None else Quotas(totals, key)

    @property
    def leaves(self) -> list["Part"]:
        return [self]

    def rows(self, turns: np.ndarray) -> np.ndarray:
        return self.rows_at(_transfer(turns, self.turns, self.left))

    def rows_at(self, own: np.ndarray) -> np.ndarray:
        """The rows at positions of `order`."""
        rows = self.order.rows(own)
        return self.quotas.rows(own // self.length, rows) if self.quotas else rows

    def parts(self, turns: np.ndarray) -> Iterator[tuple]:
        yield self, 0, np.arange(len(turns)), _transfer(turns, self.turns, self.left)

    def at(self, turns: np.ndarray) -> "Part":
        part, own = copy.copy(self), _transfer(turns, self.turns, self.left)
        part.turns, part.left = turns, np.append(own, self.left[self.left > own[-1]])
        return part

    def position(self, part: "Part", own: Any) -> Any:
        return _transfer(own, self.left, self.turns).tolist()

    def find(self, rows: np.ndarray, stop: int) -> Iterator[int]:
        """The positions left of `order` that hold some rows of the member, at least to `stop`."""
        found, present = search(self.chosen, rows)
        epochs = np.arange(self.left[0] // self.length, stop // self.length + 1)
        for row in found[present].tolist():
            draws = self.quotas.draws(epochs, row) if self.quotas else [[row]] * len(epochs)
            for epoch, some in zip(epochs.tolist(), draws, strict=True):
                for draw in some:
                    own = self.order.position(epoch, draw)
                    if own > self.left[-1] or own in self.left:
                        yield own
