"""Dequantization noise: a counter hash, and rounding that never leaves a value's bin."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_FLOAT32_BITS = 24


def _xorshift_multiply(h: Array, shift: int, factor: int) -> Array:
    return (h ^ (h >> shift)) * np.uint32(factor)


def _hash(counter: Array, first: Any, second: Any) -> Array:
    # With one key word, two keys would give the same sequence at different offsets.
    h = _xorshift_multiply(counter + first, 16, 0x85EBCA6B)
    h = _xorshift_multiply(_xorshift_multiply(h, 13, 0xC2B2AE35) + second, 16, 0x9E3779B1)
    return h ^ (h >> 15)


def random_bits(key: Array, shape: tuple[int, ...]) -> Array:
    """32 bits an element, from the key and the element's position in the whole array.

    `jax.random.bits` costs more than a small model's training step on a CPU; this is three
    multiplications an element. No bit depends on how the array is sharded.
    """
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(f"Expected one random key, got an array of {words.shape[:-1]}.")
    # Keys such as key(0) and key(1) differ in one bit, so the words are mixed first.
    first, second = jnp.uint32(0x243F6A88), jnp.uint32(0x13198A2E)
    for word in words:
        first = _hash(word, first, second)
        second = _hash(word, second, first)
    return _hash(jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape), first, second)


def precision(dtype: Any) -> int:
    """Significant bits of a float type, which can tell at most 2**bits equal bins apart."""
    return int(jnp.finfo(dtype).nmant) + 1


def _bin_edges(levels: int, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of `dtype` in each bin."""
    bins = np.arange(levels + 1)
    edges = (bins / levels).astype(dtype)
    # Positive floats are ordered like their bit patterns. The product is exact in float64.
    patterns = edges.view(f"u{edges.itemsize}") + (edges.astype(np.float64) * levels < bins)
    return patterns[:-1].view(dtype), (patterns[1:] - 1).view(dtype)


@functools.partial(jax.jit, static_argnames=("levels", "dtype"))
def dequantized(x: Array, key: Array | None, levels: int, dtype: Any) -> Array:
    """`(x + u) / levels` for integers `x` in `[0, levels)`; `u` is 0 without a key."""
    x = x.astype(jnp.int32)
    if levels & (levels - 1):
        low, high = (jnp.asarray(edge)[x] for edge in _bin_edges(levels, dtype))
        if key is None:
            return low
        u = (random_bits(key, x.shape) >> 8).astype(jnp.float32) * 2.0**-_FLOAT32_BITS
        return jnp.clip(((x + u) / levels).astype(dtype), low, high)
    # Edges at powers of two are exact, so noise can simply fill the bits below x.
    spare = _FLOAT32_BITS - (levels.bit_length() - 1)
    fixed = x << spare
    if key is not None and spare:
        fixed |= (random_bits(key, x.shape) >> (32 - spare)).astype(jnp.int32)
    value = fixed.astype(jnp.float32) * 2.0**-_FLOAT32_BITS
    extra = _FLOAT32_BITS - precision(dtype)
    if extra:
        # Round down: rounding to nearest would reach the next bin.
        pattern = jax.lax.bitcast_convert_type(value, jnp.uint32) >> extra << extra
        value = jax.lax.bitcast_convert_type(pattern, jnp.float32)
    return value.astype(dtype)
