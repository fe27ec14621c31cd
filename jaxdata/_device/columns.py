"""Whole columns on the devices, from which a compiled step gathers its rows."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdata._device.placement import Placement

_CHUNK_BYTES = 8 << 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Column:
    """A field's values, each stored flat.

    Given `[rows, height, width, 3]`, a TPU copies and pads the whole array at every dispatch.
    """

    values: Any
    row_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def take(self, rows: Any) -> Any:
        """These rows, in their own shape."""
        taken = self.values.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return taken.reshape(len(rows), *self.row_shape)


def stored_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in which a `Column` keeps an array."""
    return shape if len(shape) <= 2 else (shape[0], math.prod(shape[1:]))


@functools.partial(jax.jit, donate_argnums=0)
def write_rows(values: Any, chunk: Any, start: Any) -> Any:
    """Overwrite rows in place."""
    return jax.lax.dynamic_update_slice_in_dim(values, chunk, start, 0)


def rows_per_chunk(row_bytes: int) -> int:
    """How many rows are sent at a time."""
    return max(1, _CHUNK_BYTES // max(row_bytes, 1))


def upload(read: Callable, count: int, row_bytes: int, placement: Placement) -> dict[str, Column]:
    """Put `read(range(count))` on every device. The host holds two chunks of it at most."""
    size = min(count, rows_per_chunk(row_bytes))
    values: dict = {}
    with placement.context(), jax.transfer_guard_host_to_device("allow"):
        # The last chunk overlaps the one before, so that all have one shape and one program.
        for start in (*range(0, count - size, size), count - size):
            chunk = read(range(start, start + size))
            jax.block_until_ready(values)
            for name, rows in chunk.items():
                flat = rows.reshape(stored_shape(rows.shape))
                if name not in values:
                    shape = count, *flat.shape[1:]
                    values[name] = jnp.zeros(shape, rows.dtype, device=placement.replicated)
                values[name] = write_rows(values[name], flat, start)
    return {name: Column(values[name], rows.shape[1:]) for name, rows in chunk.items()}
