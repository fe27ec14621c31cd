"""The order of a mixture: whose turn it is at any position, in closed form."""

import math
from collections.abc import Sequence

import numpy as np

from jaxdata._core.rows import grouped
from jaxdata._core.stream.order import Order, permuted

_BITS = 31
_ONE = 1 << _BITS


def round_up(count: int, unit: int) -> int:
    """The least multiple of `unit` that is not below `count`."""
    return -(-count // unit) * unit


def _dealt(turns: np.ndarray, share: int) -> np.ndarray:
    """round(turns x share / 2**31), without overflow."""
    return (turns >> _BITS) * share + (((turns & (_ONE - 1)) * share + _ONE // 2) >> _BITS)


class Mixture:
    """Deals turns to datasets by quota, so shares hold over every stretch, however rare.

    The datasets are the leaves of a binary tree. Each node sends a fixed share of its turns left,
    which tells for any turn, in closed form, whose it is and how many that dataset had before.
    """

    def __init__(
        self,
        orders: Sequence[Order],
        lengths: Sequence[int],
        weights: Sequence[float],
        unit: int,
        block: int,
        key: int,
    ) -> None:
        self._orders, self._weights = orders, weights
        self._starts = np.cumsum([0, *lengths])
        self._unit, self._block, self._key = unit, block, key

    def rows(self, positions: np.ndarray) -> np.ndarray:
        turns, offsets = np.divmod(positions, self._unit)
        # Shuffling turns within a block keeps the same datasets from always meeting.
        turns = turns - turns % self._block + permuted(self._key, self._block, turns)
        owners = self._deal(turns)
        rows = turns * self._unit + offsets
        for owner, where in grouped(owners):
            rows[where] = self._starts[owner] + self._orders[owner].rows(rows[where])
        return rows

    def _deal(self, turns: np.ndarray) -> np.ndarray:
        """Each turn's dataset. `turns` become counts of that dataset's own turns."""
        owners = np.empty_like(turns)
        nodes = [(0, len(self._weights), np.arange(len(turns)))]
        while nodes:
            low, high, where = nodes.pop()
            if high - low == 1 or not len(where):
                owners[where] = low
                continue
            middle = (low + high) // 2
            share = math.fsum(self._weights[low:middle]) / math.fsum(self._weights[low:high])
            share = min(max(round(share * _ONE), 1), _ONE - 1)
            before = _dealt(turns[where], share)
            left = _dealt(turns[where] + 1, share) > before
            turns[where] = np.where(left, before, turns[where] - before)
            nodes += [(low, middle, where[left]), (middle, high, where[~left])]
        return owners


def mixed(
    orders: Sequence[Order],
    lengths: Sequence[int],
    weights: Sequence[float],
    per: str,
    batch_size: int,
    shuffle: bool,
    key: int,
) -> Mixture:
    """The mixture of orders whose turns are single examples or whole batches."""
    count = len(orders)
    unit, block = (
        (1, round_up(count, batch_size)) if per == "example" else (batch_size, round_up(16, count))
    )
    return Mixture(orders, lengths, weights, unit, block if shuffle else 1, key)
