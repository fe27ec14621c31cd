"""The order of a mixture: whose turn it is at any position, in closed form."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._core.rows import grouped
from jaxdata._core.stream.order import permuted, unpermuted
from jaxdata._core.stream.sampling.part import Part

_BITS = 31
_ONE = 1 << _BITS


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Deals turns to datasets by quota, so shares hold over every stretch, however rare.

    It is a node of a binary tree whose leaves are `Part`s. It sends a fixed share of its turns to
    its first side, which tells for any turn, in closed form, whose it is and how many that side
    had before.

    Attributes:
        unit: The positions in a turn.
        share: The first side's, out of 2**31.
        block: The turns that are shuffled together, so that the same datasets don't always meet.
    """

    sides: Sequence["Part | Mixture"]
    unit: int
    share: int = _ONE
    block: int = 1
    key: int = 0

    @functools.cached_property
    def length(self) -> int:
        return sum(side.length for side in self.sides)

    @functools.cached_property
    def leaves(self) -> list[Part]:
        return [part for side in self.sides for part in side.leaves]

    @property
    def reach(self) -> int:
        """How far from its turn a part's position may come."""
        return self.unit * self.block + max(side.reach for side in self.sides)

    def parts(self, positions: np.ndarray) -> Iterator[tuple]:
        """Each part with its first row, its places in `positions`, and its own positions."""
        sides, turns = self._deal(positions)
        for i, where in grouped(sides):
            for part, start, within, own in self.sides[i].parts(turns[where]):
                yield part, start + i * self.sides[0].length, where[within], own

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """The row at each position, of all parts laid end to end."""
        rows = np.empty_like(positions)
        for part, start, where, own in self.parts(positions):
            rows[where] = start + part.rows_at(own)
        return rows

    def at(self, left: np.ndarray) -> "Mixture":
        """A copy whose parts stand where they do when only these positions are left.

        Within a block a side's turns come in any order, so the rest of the block leaves gaps.
        """
        stop = left[-1] + -left[-1] % (self.unit * self.block)
        sides, turns = self._deal(np.append(left[:-1], np.arange(left[-1], stop)))
        first = self._dealt(stop // self.unit) * self.unit
        moved = [
            side.at(np.append(np.sort(turns[sides == i]), stop - first if i else first))
            for i, side in enumerate(self.sides)
        ]
        return dataclasses.replace(self, sides=moved)

    def position(self, part: Part, own: int) -> int:
        """Where one of a part's own positions comes."""
        i = part not in self.sides[0].leaves
        turn, offset = divmod(self.sides[i].position(part, own), self.unit)
        middle = turn * _ONE + _ONE // 2
        turn = middle // (_ONE - self.share) if i else (middle - 1) // self.share
        return unpermuted(self.key, self.block, *divmod(turn, self.block)) * self.unit + offset

    def _dealt(self, turns: Any) -> Any:
        """round(turns x share / 2**31), without overflow."""
        high, low = turns >> _BITS, turns & (_ONE - 1)
        return high * self.share + ((low * self.share + _ONE // 2) >> _BITS)

    def _deal(self, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Whether each position is the second side's, and which of its side's positions it is."""
        turns, offsets = np.divmod(positions, self.unit)
        if self.block > 1:
            turns += permuted(self.key, self.block, turns) - turns % self.block
        before = self._dealt(turns)
        second = self._dealt(turns + 1) == before
        return second, np.where(second, turns - before, before) * self.unit + offsets


def by_quota(orders: Sequence[Part | Mixture], weights: Sequence[float], unit: int) -> Any:
    """Orders that take turns of `unit` positions, as evenly as their weights allow."""
    half = len(orders) // 2
    if not half:
        return orders[0]
    share = round(math.fsum(weights[:half]) / math.fsum(weights) * _ONE)
    sides = [by_quota(orders[s], weights[s], unit) for s in (slice(half), slice(half, None))]
    return Mixture(sides, unit, min(max(share, 1), _ONE - 1))


def mixed(
    parts: Sequence[Part], weights: Sequence[float], per: str, batch_size: int, key: int
) -> Mixture:
    """The mixture of parts whose turns are single examples or whole batches."""
    if per == "example":
        unit, block = 1, math.ceil(len(parts) / batch_size) * batch_size
    else:
        unit, block = batch_size, math.ceil(16 / len(parts)) * len(parts)
    return Mixture(
        [by_quota(parts, weights, unit)], unit, _ONE, block if parts[0].shuffle else 1, key
    )
