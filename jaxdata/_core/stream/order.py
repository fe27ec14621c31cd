"""Which row comes at which position of a stream.

Orders are pure functions of (seed, position), built on integer arithmetic of our own so that no
NumPy release can change them. Golden tests pin them: a seed keeps its order for good.
"""

import dataclasses
import hashlib
import math
from typing import Any, Literal

import numpy as np

from jaxdata._core.errors import whole_number
from jaxdata._core.rows import grouped
from jaxdata._core.source import WINDOW_BYTES
from jaxdata._core.view import View

# A Feistel network is not uniform on tiny domains, so up to here we sort by hash.
_SORT_LIMIT = 4096
_ROUNDS = 6
_GOLDEN = 0x9E3779B97F4A7C15


def derive_key(*parts: int | str) -> int:
    """A 64-bit key. Hashed, because with `seed + epoch` seed 1 would replay seed 0."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


def splitmix(key: np.ndarray | int, counters: np.ndarray) -> np.ndarray:
    """SplitMix64's outputs number `counters` from the state `key`."""
    x = (counters.astype(np.uint64) + 1) * _GOLDEN + key
    x ^= x >> 30
    x *= 0xBF58476D1CE4E5B9
    x ^= x >> 27
    x *= 0x94D049BB133111EB
    x ^= x >> 31
    return x


def _divide(values: np.ndarray, by: int) -> tuple[np.ndarray, np.ndarray]:
    """`np.divmod`, which unlike `//` has no fast path for one divisor."""
    quotients = values // by
    return quotients, values - quotients * by


def _network(key: int, size: int, epoch: int) -> tuple[int, int, np.ndarray, np.ndarray]:
    """The height and width of an epoch's grid, and each round's key and modulus."""
    high = math.isqrt(size - 1) + 1
    wide = -(-size // high)
    keys = splitmix(splitmix(key, np.array([epoch])), np.arange(_ROUNDS))
    return high, wide, keys, np.array([high, wide] * (_ROUNDS // 2), np.uint64)


def _feistel(key: int, size: int, epoch: int, values: np.ndarray) -> np.ndarray:
    """Permute [0, size) as a grid, shifting its rows and its columns in turn."""
    high, wide, keys, moduli = _network(key, size, epoch)
    # With more values than inputs, hashing each input once and looking it up is cheaper.
    tables = (
        splitmix(keys[:, None], np.arange(high)) % moduli[:, None] if len(values) > high else None
    )

    def shifted(values: np.ndarray) -> np.ndarray:
        left, right = (half.view(np.uint64) for half in _divide(values, wide))
        for i, modulus in enumerate(moduli):
            if tables is None:
                left += splitmix(keys[i], right) % modulus
            else:
                left += tables[i].take(right.view(np.int64), mode="clip")
            left, right = right, np.minimum(left, left - modulus, out=left)
        return left.view(np.int64) * wide + right.view(np.int64)

    result = shifted(values)
    # The grid is a little larger than the domain; walk on from what lands outside.
    outside = np.flatnonzero(result >= size)
    while len(outside):
        result[outside] = shifted(result[outside])
        outside = outside[result[outside] >= size]
    return result


def permuted(key: int, size: int, positions: np.ndarray) -> np.ndarray:
    """The values at `positions` of endless permutations of [0, size), laid end to end."""
    epochs, offsets = _divide(positions, size)
    if not len(positions):
        return offsets
    if size <= _SORT_LIMIT:
        distinct, which = np.unique(epochs, return_inverse=True)
        ranks = splitmix(splitmix(key, distinct)[:, None], np.arange(size))
        # The row in the low bits breaks ties, so any sorting algorithm gives the same order.
        low = np.uint64(_SORT_LIMIT - 1)
        packed = np.sort(ranks & ~low | np.arange(size, dtype=np.uint64), axis=1)
        return (packed[which, offsets] & low).view(np.int64)
    first = epochs.min()
    runs: Any = [(first, slice(None))] if first == epochs.max() else grouped(epochs)
    for epoch, where in runs:
        offsets[where] = _feistel(key, size, epoch, offsets[where])
    return offsets


def unpermuted(key: int, size: int, epoch: int, value: int) -> int:
    """The position in an epoch at which `permuted` gives a value."""
    start = epoch * size
    if size <= _SORT_LIMIT:
        return start + permuted(key, size, start + np.arange(size)).tolist().index(value)
    _, wide, keys, moduli = _network(key, size, epoch)
    while True:
        left, right = divmod(value, wide)
        for round_key, modulus in zip(keys[::-1], moduli[::-1].tolist(), strict=True):
            left, right = (right - splitmix(round_key, np.array([left])).item()) % modulus, left
        value = left * wide + right
        if value < size:
            return start + value


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A shuffle for remote or spinning storage: `ds.stream(n, shuffle=Blocks())`.

    Each epoch permutes blocks of `size` consecutive rows, then shuffles the rows within each
    `window` blocks. A window is fetched in bulk; up to two are held in memory, still encoded.

    `Blocks("auto")` makes each chunk of HDF5 or Zarr, or each row group of Parquet, a block, and
    takes as many to a window as fit 64 MiB: at least two, and at most `window`.

    The size matters far more to the mixing than the window, so the default has small blocks and a
    window that needs little memory. Raise `size` for fewer requests on data that is already
    shuffled, and `window` for batches of thousands of rows. A window of over about 4 GiB is fetched
    batch by batch. On a first run, the first batch waits for the remote shards of its window: up to
    about 256 with the default.

    Example:
        >>> ds = jd.from_arrays({"id": np.arange(64)})
        >>> batch = next(ds.stream(64, shuffle=jd.Blocks(size=4, window=2)))
        >>> sorted(batch["id"]) == list(range(64))
        True
    """

    size: int | Literal["auto"] = 16
    window: int = 256

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if (name, value) != ("size", "auto"):
                vars(self)[name] = whole_number(f"Blocks {name}", value)


@dataclasses.dataclass(frozen=True)
class Sequential:
    """File order, repeated."""

    length: int

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return positions % self.length

    def position(self, epoch: int, row: int) -> int:
        return epoch * self.length + row


@dataclasses.dataclass(frozen=True)
class Shuffled:
    """A fresh permutation of all rows each epoch."""

    length: int
    key: int

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return permuted(self.key, self.length, positions)

    def position(self, epoch: int, row: int) -> int:
        return unpermuted(self.key, self.length, epoch, row)


class BlockShuffled:
    """The order that `Blocks` describes. Windows are numbered on through the epochs."""

    def __init__(self, view: View, key: int, blocks: Blocks) -> None:
        length, size, window = len(view), blocks.size, blocks.window
        self.length, self._key, self._first_edge = length, key, None
        if size == "auto":
            size, size_bytes = view.source.chunk
            window = min(window, max(WINDOW_BYTES // size_bytes, 2))
            self._first_edge = -int(view.rows[0]) % size
        self._size = min(size, length)
        self._full = length // self._size
        self._count = -(-length // self._size)
        self._windows = -(-self._count // window)

    def window(self, position: Any) -> Any:
        """The number of the window that holds a position, or each of an array of them."""
        epoch, offset = divmod(position, self.length)
        within = ((offset // self._size + 1) * self._windows - 1) // self._count
        return epoch * self._windows + within

    def span(self, window: int) -> range:
        """A window's positions. Blocks are dealt evenly, so the last window is not tiny."""
        epoch, within = divmod(window, self._windows)
        start, stop = (w * self._count // self._windows * self._size for w in (within, within + 1))
        return range(epoch * self.length + start, epoch * self.length + min(stop, self.length))

    def rows(self, positions: np.ndarray) -> np.ndarray:
        rows = np.empty_like(positions)
        for window, where in grouped(self.window(positions)):
            rows[where] = self._window_rows(window, positions[where])
        return rows

    def position(self, epoch: int, row: int) -> int:
        slot, offset = divmod((row - self._turn(epoch)) % self.length, self._size)
        if slot < self._full:
            slot = unpermuted(derive_key(self._key, "blocks", epoch), self._full, 0, slot)
        unshuffled = epoch * self.length + slot * self._size + offset
        window = self.window(unshuffled)
        span, key = self.span(window), derive_key(self._key, "window", window)
        return span.start + unpermuted(key, len(span), 0, unshuffled - span.start)

    def _window_rows(self, window: int, positions: np.ndarray) -> np.ndarray:
        span = self.span(window)
        epoch, start = divmod(span.start, self.length)
        key = derive_key(self._key, "window", window)
        slots, offsets = np.divmod(
            start + permuted(key, len(span), positions - span.start), self._size
        )
        full = slots < self._full
        slots[full] = permuted(derive_key(self._key, "blocks", epoch), self._full, slots[full])
        return (slots * self._size + offsets + self._turn(epoch)) % self.length

    def _turn(self, epoch: int) -> int:
        """Turning an epoch moves the block edges, unless they are those of the stored chunks."""
        if self._first_edge is None:
            return derive_key(self._key, "turn", epoch) % self.length
        return self._first_edge


#: Maps positions to rows by `rows`, and by `position` a row to where it comes in an epoch.
Order = Sequential | Shuffled | BlockShuffled


def make_order(view: View, key: int, shuffle: bool | Blocks) -> Order:
    """The order that a `shuffle=` argument asks for."""
    if isinstance(shuffle, Blocks):
        return BlockShuffled(view, key, shuffle)
    if not isinstance(shuffle, bool | np.bool_):
        raise TypeError(
            f"shuffle must be True, False or jaxdata.Blocks(...), got {shuffle!r}. "
            "There is no buffer to size: True shuffles the whole dataset."
        )
    return Shuffled(len(view), key) if shuffle else Sequential(len(view))
