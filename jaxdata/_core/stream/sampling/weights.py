"""Drawing rows in proportion to their weights, by quota and in closed form."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata._core.labels import check_weights
from jaxdata._core.stream.order import splitmix

if TYPE_CHECKING:
    from jaxdata._core.dataset import Dataset

_PIECE_ROWS = 1 << 20


def cumulative_weights(dataset: "Dataset", weights: Any) -> np.ndarray:
    """The weight before each row, and then of all. No other array of that size is made."""
    if not isinstance(weights, str):
        dataset, weights = dataset.with_columns(weights=weights), "weights"
    totals = np.zeros(len(dataset) + 1)
    for start in range(0, len(dataset), _PIECE_ROWS):
        piece = check_weights(dataset[start : start + _PIECE_ROWS]._keys(weights), "Row weights")
        totals[start + 1 :][: len(piece)] = totals[start] + piece.cumsum()
    if not 0 < totals[-1] < np.inf:
        raise ValueError(
            f"The row weights sum to {totals[-1]:g}. Give some row a weight above 0, and keep the "
            "sum finite."
        )
    return totals


@dataclasses.dataclass(frozen=True, eq=False)
class Quotas:
    """Shares each epoch's draws out among the rows, in row order, for an `Order` to shuffle.

    The rows are the leaves of a binary tree whose nodes are split where their weight is halved.
    Each node sends left its share, rounded, of all the draws that it has had since epoch 0. So
    remainders carry over, and a rounding error shrinks by half on its way down.

    Attributes:
        totals: As `cumulative_weights` gives them.
        key: Breaks ties, so that rows of one weight don't take turns in a pattern.
    """

    totals: np.ndarray
    key: int

    def rows(self, epochs: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """The row of each draw."""
        return self._descend(epochs, draws, by_row=False)[0]

    def draws(self, epochs: np.ndarray, row: int) -> list[range]:
        """A row's draws in each epoch."""
        if self.totals[row] == self.totals[row + 1]:
            return [range(0)] * len(epochs)
        _, firsts, counts = self._descend(epochs, row, by_row=True)
        return [*map(range, firsts, firsts + counts)]

    def _descend(self, epochs: np.ndarray, target: Any, by_row: bool) -> tuple[np.ndarray, ...]:
        """The leaf of a row or a draw: its row, first draw and number of draws in each epoch."""
        totals, low = self.totals, np.zeros_like(epochs)
        first, high = low, low + len(totals) - 1
        # The node's draws before the epoch, and by its end.
        counts = np.stack([epochs, epochs + 1]) * high
        while (high - low > 1).any():
            below, above = totals[low], totals[high]
            half = (below + above) / 2
            middle = np.maximum(totals.searchsorted(half) - 1, low)
            middle = middle + (totals[middle + 1] - half <= half - totals[middle])
            middle = np.maximum(np.minimum(middle, high - 1), low + 1)
            rounding = 0.45 + splitmix(self.key, middle) / 2**64 / 10
            share = (totals[middle] - below) / (above - below)
            left = (counts * share + rounding).astype(np.int64)
            split = first + left[1] - left[0]
            right = target >= (middle if by_row else split)
            low, high = np.where(right, middle, low), np.where(right, high, middle)
            first, counts = np.where(right, split, first), np.where(right, counts - left, left)
        return low, first, counts[1] - counts[0]
