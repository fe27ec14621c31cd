"""The random generators of a batch's rows: `Generator(PCG64(key * 2**64 + position))`.

NumPy takes ten times as long to hash such a seed as to make the generator. So the hash, which is
`SeedSequence`'s and which NumPy promises not to change, is done here for all rows at once.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence
from numpy.random.bit_generator import ISpawnableSeedSequence


def _powers(first: int, factor: int, count: int) -> np.ndarray:
    return np.array([[first * factor**i % 2**32] for i in range(count)], np.uint32)


_INTO_POOL = _powers(0x43B0D7E5, 0x931E8875, 17)
_FROM_POOL = _powers(0x8B51F9DD, 0x58F38DED, 9)
_KEPT, _TAKEN, _SHIFT = np.uint32(0xCA01F9DD), np.uint32(0x4973F715), np.uint32(16)
_OTHERS = [np.delete(np.arange(4), word) for word in range(4)]


def generators(key: int, positions: np.ndarray) -> Iterator[Generator]:
    """A new generator for each position."""
    seeds = map((key << 64).__add__, positions.tolist())
    return map(Generator, map(PCG64, map(_Hashed, seeds, _states(key, positions))))


def _hash(words: np.ndarray, constants: np.ndarray) -> np.ndarray:
    words = (words ^ constants[:-1]) * constants[1:]
    return words ^ (words >> _SHIFT)


def _states(key: int, positions: np.ndarray) -> np.ndarray:
    """`SeedSequence(seed).generate_state(4, np.uint64)` of each seed, one per line."""
    seeds = np.empty((len(positions), 2), "<u8")
    seeds[:, 0], seeds[:, 1] = positions, key
    pool = _hash(seeds.view("<u4").T.copy(), _INTO_POOL[:5])
    for word, others in enumerate(_OTHERS):
        hashed = _hash(pool[word], _INTO_POOL[4 + 3 * word : 8 + 3 * word])
        mixed = pool[others] * _KEPT - hashed * _TAKEN
        pool[others] = mixed ^ (mixed >> _SHIFT)
    words = _hash(np.concatenate([pool, pool]), _FROM_POOL)
    return np.ascontiguousarray(words.T, "<u4").view("<u8").astype(np.uint64, copy=False)


class _Hashed(ISpawnableSeedSequence):
    """Hands a ready state to PCG64. From then on it stands for `SeedSequence(seed)`."""

    def __init__(self, seed: int, state: np.ndarray) -> None:
        self._seed = seed
        self._state: np.ndarray | None = state

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        state, self._state = self._state, None
        return self._sequence.generate_state(n_words, dtype) if state is None else state

    @functools.cached_property
    def _sequence(self) -> SeedSequence:
        return SeedSequence(self._seed)

    def spawn(self, n_children: int) -> Any:
        return self._sequence.spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sequence, name)

    def __reduce__(self) -> Any:
        return self._sequence.__reduce__()
