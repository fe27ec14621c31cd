"""Moving arrays onto devices, on one host or several."""

from collections.abc import Generator, Iterable
from concurrent.futures import Future
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxdata._core.workers.threads import read_ahead


def move(leaf: Any, sharding: Sharding) -> jax.Array:
    """`jax.device_put`, without its exchange of a host's own values among all the hosts."""
    with jax.set_mesh(None):
        if is_key(leaf) and not (is_local(leaf) and sharding.is_fully_addressable):
            return wrap_key(leaf, move(key_data(leaf), sharding))
        if sharding.is_fully_addressable:
            return jax.device_put(local_copy(leaf), sharding)
        if is_local(leaf):
            return assemble(np.asarray(leaf), sharding)
        return jax.device_put(leaf, sharding)


def assemble(
    rows: np.ndarray, sharding: Sharding, share: Fraction | int = 1, axis: int = 0
) -> jax.Array:
    """A global array, from the `share` of its rows along `axis` that this host's devices hold."""
    shape = tuple(size // share if i == axis else size for i, size in enumerate(rows.shape))
    return jax.make_array_from_process_local_data(sharding, rows, shape)


def ahead(dispatched: Iterable, depth: int) -> Generator:
    """The items, made `depth` ahead on the calling thread. A fault waits until its item is due.

    JAX's transfers and programs return at once and run by themselves, so no executor is needed.
    """
    return read_ahead(_as_future, dispatched, depth)


def _as_future(value: Any) -> Future:
    future: Future = Future()
    future.set_result(value)
    return future


def is_local(leaf: Any) -> bool:
    """Whether no part of a value is on another host."""
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable


def local_copy(leaf: Any) -> Any:
    """This host's copy of an array that is replicated over hosts; any other value as it is."""
    return leaf.addressable_data(0) if not is_local(leaf) and leaf.is_fully_replicated else leaf


def is_key(leaf: Any) -> bool:
    """Whether this is a typed random key."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_data(leaf: Any) -> Any:
    """A typed key's integers; any other value as it is."""
    with jax.set_mesh(None):
        return jax.random.key_data(leaf) if is_key(leaf) else leaf


def wrap_key(leaf: Any, data: Any) -> jax.Array:
    """Undo `key_data(leaf)`, with other integers."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf)) if is_key(leaf) else data
