"""The order of a mixture: whose turn it is at any position, in closed form."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxdata._core.rows import grouped
from jaxdata._core.stream.order import permuted, unpermuted
from jaxdata._core.stream.sampling.part import Member, Part

_BITS = 31
_ONE = 1 << _BITS


def _dealt(turns: np.ndarray, share: int) -> np.ndarray:
    """round(turns x share / 2**31), without overflow."""
    return (turns >> _BITS) * share + (((turns & (_ONE - 1)) * share + _ONE // 2) >> _BITS)


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Deals turns to datasets by quota, so shares hold over every stretch, however rare.

    The datasets are the leaves of a binary tree. Each node sends a fixed share of its turns left,
    which tells for any turn, in closed form, whose it is and how many that dataset had before.

    Attributes:
        unit: The positions in a turn.
        block: The turns that are shuffled together, so that the same datasets don't always meet.
    """

    orders: Sequence["Part | Mixture"]
    weights: Sequence[float]
    unit: int
    block: int = 1
    key: int = 0

    @functools.cached_property
    def starts(self) -> list[int]:
        """The first row of each dataset, and then the number of rows."""
        return [0, *itertools.accumulate(order.length for order in self.orders)]

    @property
    def length(self) -> int:
        return self.starts[-1]

    def parts(self, positions: np.ndarray) -> Iterator[tuple]:
        """Each part with its first row, its places in `positions`, and its own positions."""
        owners, turns = self._locate(positions)
        for owner, where in grouped(owners):
            for part, start, within, own in self.orders[owner].parts(turns[where]):
                yield part, self.starts[owner] + start, where[within], own

    def rows(self, positions: np.ndarray) -> np.ndarray:
        rows = np.empty_like(positions)
        for part, start, where, own in self.parts(positions):
            rows[where] = start + part.rows_at(own)
        return rows

    def leaves(self) -> list[Part]:
        return [part for order in self.orders for part in order.leaves()]

    def map_parts(self, left: np.ndarray, change: Callable[[Part, np.ndarray], Part]) -> "Mixture":
        """The mixture of `change(part, its turns that are left)`, when these positions are left.

        Within a block, a part's turns come in any order, so the rest of the block leaves gaps.
        """
        stop, counts = self._counts(int(left[-1]))
        owners, turns = self._locate(np.append(left[:-1], np.arange(left[-1], stop)))
        orders = [
            order.map_parts(np.append(np.sort(turns[owners == i]), counts[i]), change)
            for i, order in enumerate(self.orders)
        ]
        return dataclasses.replace(self, orders=orders)

    def positions(self, member: Member, rows: np.ndarray, stop: int) -> Iterator[int]:
        """Where some rows of a member come: everywhere before `stop`, and in a few more places."""
        for i, count in enumerate(self._counts(stop)[1]):
            for own in self.orders[i].positions(member, rows, count):
                turn, offset = divmod(own, self.unit)
                for share, bias in reversed(self._paths[i]):
                    turn = ((turn + 1) * _ONE - bias - 1) // share
                yield (
                    unpermuted(self.key, self.block, *divmod(turn, self.block)) * self.unit + offset
                )

    def _counts(self, position: int) -> tuple[int, list[int]]:
        """The first edge of a block from a position on, and each dataset's positions before it."""
        stop, counts = position + -position % (self.unit * self.block), []
        for path in self._paths:
            turns = stop // self.unit
            for share, bias in path:
                turns = (turns * share + bias) >> _BITS
            counts.append(turns * self.unit)
        return stop, counts

    @functools.cached_property
    def _paths(self) -> list[list[tuple[int, int]]]:
        """For each dataset, the share and rounding with which each node sends turns its way."""

        def below(low: int, high: int) -> list:
            if high - low == 1:
                return [[]]
            middle, share = self._split(low, high)
            return [[(share, _ONE // 2), *path] for path in below(low, middle)] + [
                [(_ONE - share, _ONE // 2 - 1), *path] for path in below(middle, high)
            ]

        return below(0, len(self.weights))

    def _split(self, low: int, high: int) -> tuple[int, int]:
        """Where a node divides its datasets, and the share of the left ones."""
        middle = (low + high) // 2
        share = math.fsum(self.weights[low:middle]) / math.fsum(self.weights[low:high])
        return middle, min(max(round(share * _ONE), 1), _ONE - 1)

    def _locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's dataset, and which of that dataset's positions it is."""
        turns, offsets = np.divmod(positions, self.unit)
        turns = turns - turns % self.block + permuted(self.key, self.block, turns)
        owners = self._deal(turns)
        return owners, turns * self.unit + offsets

    def _deal(self, turns: np.ndarray) -> np.ndarray:
        """Each turn's dataset. `turns` become counts of that dataset's own turns."""
        owners = np.empty_like(turns)
        nodes = [(0, len(self.weights), np.arange(len(turns)))]
        while nodes:
            low, high, where = nodes.pop()
            if high - low == 1 or not len(where):
                owners[where] = low
                continue
            middle, share = self._split(low, high)
            before = _dealt(turns[where], share)
            left = _dealt(turns[where] + 1, share) > before
            turns[where] = np.where(left, before, turns[where] - before)
            nodes += [(low, middle, where[left]), (middle, high, where[~left])]
        return owners


def mixed(
    orders: Sequence[Part],
    weights: Sequence[float],
    per: str,
    batch_size: int,
    shuffle: object,
    key: int,
) -> Mixture:
    """The mixture of orders whose turns are single examples or whole batches."""
    if per == "example":
        unit, block = 1, math.ceil(len(orders) / batch_size) * batch_size
    else:
        unit, block = batch_size, math.ceil(16 / len(orders)) * len(orders)
    return Mixture(orders, weights, unit, block if shuffle else 1, key)
