"""Whole columns on the devices, from which a compiled step gathers its rows."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxdata._core.fields import is_dense
from jaxdata._core.view import View
from jaxdata._device.dtypes import device_fields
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


@functools.partial(jax.jit, donate_argnums=0)
def write_rows(values: Any, chunk: Any, start: Any) -> Any:
    """Overwrite rows in place."""
    return jax.lax.dynamic_update_slice_in_dim(values, chunk, start, 0)


def upload(view: View, placement: Placement) -> dict[str, Column]:
    """Put a view's numeric arrays on every device. The host holds two chunks of them at most."""
    view = view.select(name for name, field in view.spec.items() if is_dense(field))
    count = len(view)
    size = min(count, _CHUNK_BYTES // view.row_size() or 1)
    values: dict = {}
    with placement.context(), jax.transfer_guard_host_to_device("allow"):
        # The last chunk overlaps the one before, so that all have one shape and one program.
        for start in (*range(0, count - size, size), count - size):
            chunk = device_fields(view.read(range(start, start + size)))
            jax.block_until_ready(values)
            for name, rows in chunk.items():
                flat = rows.reshape(size, -1) if rows.ndim > 2 else rows
                if name not in values:
                    shape = count, *flat.shape[1:]
                    values[name] = jnp.zeros(shape, rows.dtype, device=placement.replicated)
                values[name] = write_rows(values[name], flat, start)
    return {name: Column(values[name], rows.shape[1:]) for name, rows in chunk.items()}
