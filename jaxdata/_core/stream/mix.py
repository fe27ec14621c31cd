"""Weighted mixtures of datasets as one seekable stream."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import listing, unknown, whole_number
from jaxdata._core.fingerprint import digest
from jaxdata._core.labels import check_weights
from jaxdata._core.rows import grouped
from jaxdata._core.stream.order import Blocks, Order, derive_key, make_order, permuted
from jaxdata._core.stream.plan import Plan, Transform
from jaxdata._core.stream.stream import Stream
from jaxdata._core.transforms.concat import check_alike, concatenate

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
        orders: list[Order],
        lengths: list[int],
        weights: list[float],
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


def _weights_for(names: list[Any], weights: Any) -> np.ndarray:
    if weights is None:
        return np.ones(len(names))
    if isinstance(weights, Mapping):
        for name in weights:
            if name not in names:
                raise ValueError(unknown("dataset in this mix named", name, names))
        if missing := [name for name in names if name not in weights]:
            raise ValueError(f"weights lacks {listing(missing)}. Give each one; 0 leaves it out.")
        weights = [weights[name] for name in names]
    array = check_weights(weights, "Mixture weights")
    if len(array) != len(names) or not array.any():
        raise ValueError(
            f"Expected {len(names)} weights, not all 0, got {listing(array.tolist())}."
        )
    return array


def mix(
    datasets: Sequence[Dataset] | Mapping[Any, Dataset],
    n: int,
    *,
    weights: Sequence[float] | Mapping[Any, float] | None = None,
    per: str = "example",
    seed: int = 0,
    shuffle: bool | Blocks = True,
    transform: Transform | None = None,
    shard: tuple[int, int] | None = None,
    threads: int | None = None,
) -> Stream:
    """A Stream that draws from several datasets, each going through its own epochs.

    `mix(ds.groups("label"), 64)` gives class-balanced batches.

    Args:
        datasets: A list or mapping of datasets with the same fields.
        n: Rows in a batch, over all hosts.
        weights: Relative shares, as a list or by the mapping's keys. Equal by default.
        per: "example" mixes within a batch; "batch" takes each batch from one dataset.
        seed, shuffle, transform, shard, threads: As for `Dataset.stream`.
    """
    if not isinstance(datasets, Mapping | Sequence):
        raise TypeError(f"mix needs a list or mapping of Datasets, got {type(datasets).__name__}.")
    named = dict(datasets) if isinstance(datasets, Mapping) else dict(enumerate(datasets))
    if not named or not all(isinstance(dataset, Dataset) for dataset in named.values()):
        raise ValueError(f"mix needs one or more Datasets, got {datasets!r:.200}.")
    if per not in ("example", "batch"):
        raise ValueError(f'per must be "example" or "batch", got {per!r}.')
    n, seed = whole_number("Batch size", n), whole_number("seed", seed, 0)
    check_alike({name: each._view.spec for name, each in named.items()}, "Mixed")
    given = _weights_for(list(named), weights)
    used = [(name, w) for name, w in zip(named, given.tolist(), strict=True) if w > 0]
    if empty := [name for name, _ in used if not len(named[name])]:
        raise ValueError(f"The datasets {listing(empty)} are empty. Leave them out of the mix.")
    views = [named[name]._view for name, _ in used]
    shares = [w / math.fsum(given) for _, w in used]
    lengths, count = [len(view.rows) for view in views], len(views)
    orders = [
        make_order(size, derive_key("mix", seed, i), shuffle) for i, size in enumerate(lengths)
    ]
    unit, block = (1, round_up(count, n)) if per == "example" else (n, round_up(16, count))
    order = Mixture(orders, lengths, shares, unit, block if shuffle else 1, derive_key("mix", seed))
    settings = {"per": per, "weights": shares if count <= 8 else digest(shares)}
    plan = Plan(concatenate(views), order, n, seed, shuffle, transform, tuple(views), settings)
    return Stream(plan, shard, threads)
