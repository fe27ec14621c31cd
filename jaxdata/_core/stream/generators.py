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
_KEPT, _TAKEN, _SHIFT = 0xCA01F9DD, 0x4973F715, 16
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_OTHERS = [np.delete(np.arange(4), word) for word in range(4)]


def generators(key: int, positions: np.ndarray) -> Iterator[Generator]:
    """A new generator for each position."""
    seeds = map((key << 64).__add__, positions.tolist())
    return map(Generator, map(PCG64, map(_Hashed, seeds, _states(key, positions))))


def uniforms(key: int, positions: np.ndarray, count: int) -> np.ndarray:
    """`random(count)` of each position's generator, one per line, in a fifth of the time."""
    words = _states(key, positions).astype("<u8").view("<u2").astype(float)
    factors = _pcg_factors(count)
    a, b, c, d = (words @ factors[:, :-1] + factors[:, -1:]).astype(np.uint64)
    high = c + (d << 32) + ((b + (a >> 32)) >> 32)
    folded, turn = high ^ (a + (b << 32)), high >> 58
    return ((folded >> turn | folded << (64 - turn)) >> 11) / 2**53


@functools.cache
def _pcg_factors(count: int) -> np.ndarray:
    """PCG64's state at each draw is linear in the 16 short words of its seed and sequence.

    These are the factors, and last the constant, as (32-bit part, word, draw). Sums of such
    products stay below 2**53, so float64 holds them exactly.
    """
    factors, power, total = [], _MULTIPLIER, _MULTIPLIER + 1
    for _ in range(count):
        power = power * _MULTIPLIER % 2**128
        total += power
        shifted = [factor << (16 * i + 64) % 128 for factor in (power, 2 * total) for i in range(8)]
        factors += [factor >> 32 * i & 0xFFFFFFFF for factor in (*shifted, total) for i in range(4)]
    return np.reshape(factors, (count, 17, 4)).T.astype(float, order="C")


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
