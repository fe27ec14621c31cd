"""Where arrays live: the mesh, each host's share of a batch, and agreement between hosts."""

import contextlib
import json
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jaxdata._core.errors import listing
from jaxdata._core.stream.stream import check_divides


class Placement:
    """The devices of one run.

    The mesh is the one given, else the one the weights live on, else the one set with
    `jax.set_mesh`, else all devices in a row. Work runs on a twin of it with Auto axes, because
    ordinary indexing fails under Explicit ones.

    Attributes:
        mesh: The twin; `None` when there is one device and no mesh was asked for.
        count: The number of ways a batch is split.
        replicated: The sharding of arrays that every device holds whole.
        hosts: The number of processes that take part.
        is_main: Whether this process is the one that prints.
    """

    def __init__(self, mesh: Mesh | None, leaves: Any = ()) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(
                f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh gives; got {mesh!r:.80}."
            )
        leaves = jax.tree.leaves(leaves)
        self._home = _current_mesh(leaves) if mesh is None else mesh
        self.mesh: Mesh | None = None
        self.replicated: Sharding
        self.count = 1
        if self._home is None and jax.device_count() == 1:
            self.replicated = jax.sharding.make_single_device_sharding(jax.devices()[0])
        else:
            self.mesh = auto_twin(self._home or Mesh(np.array(jax.devices()), ("data",)))
            self.replicated = NamedSharding(self.mesh, P())
            self.count = self.mesh.shape[batch_axis(self.mesh)]
        devices: set[Any] = self.replicated.device_set
        processes = {device.process_index for device in devices}
        self.hosts = len(processes)
        self.is_main = jax.process_index() == min(processes)
        if processes != {jax.process_index()} and self.hosts != jax.process_count():
            raise ValueError(
                f"The mesh has devices of hosts {sorted(processes)} out of {jax.process_count()}. "
                "Use devices of every host, or of this host alone."
            )
        self._slots: dict[int, np.ndarray] = {}

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """What compiled steps must run under; it overrides the caller's `jax.set_mesh`."""
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def batch_sharding(self, leading_axes: int = 0) -> Sharding:
        """The sharding of arrays whose rows come after `leading_axes` other axes."""
        if self.mesh is None:
            return self.replicated
        return NamedSharding(self.mesh, P(*[None] * leading_axes, batch_axis(self.mesh)))

    def slots(self, batch_size: int) -> np.ndarray:
        """The rows of each batch that this host's devices hold, in rising order."""
        if batch_size not in self._slots:
            self._slots[batch_size] = local_slots(self.batch_sharding(), batch_size)
        return self._slots[batch_size]

    def put_batch(self, batch: Any, batch_size: int, leading_axes: int = 0) -> Any:
        """This host's `slots` of a batch, as a compiled program takes them."""
        if self.mesh is None and jax.default_backend() == "cpu":
            return batch  # nothing to overlap, and a program takes NumPy faster than device_put
        sharding, slots = self.batch_sharding(leading_axes), self.slots(batch_size)
        if self.hosts == 1:
            return jax.device_put(batch, sharding)
        return jax.tree.map(
            lambda rows: assemble(rows, slots, batch_size, sharding, leading_axes), batch
        )

    def put_replicated(self, tree: Any) -> Any:
        """Whole copies on every device, of values that are equal on all hosts."""
        return jax.tree.map(lambda leaf: move(leaf, self.replicated), tree)

    def sharding_of(self, leaf: Any) -> Sharding:
        """Where a leaf of the model or optimizer belongs: split as the user split it, or whole."""
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or self.mesh is None:
            return self.replicated
        if _axes(sharding.spec) <= set(self.mesh.axis_names):
            return NamedSharding(self.mesh, sharding.spec, memory_kind=sharding.memory_kind)
        if sharding.is_fully_replicated:
            return self.replicated
        raise ValueError(
            f"A weight of shape {leaf.shape} is sharded as {sharding.spec}, but the mesh has the "
            f"axes {listing(self.mesh.axis_names)}. Pass the mesh it is sharded over, or none."
        )

    def place(self, leaves: Sequence[Any], *, copy: bool = False) -> list[Any]:
        """The leaves on the mesh; with `copy`, as fresh arrays that may be donated."""
        shardings = [self.sharding_of(leaf) for leaf in leaves]
        moved = [
            leaf if getattr(leaf, "committed", False) and leaf.sharding == to else move(leaf, to)
            for leaf, to in zip(leaves, shardings, strict=True)
        ]
        if not copy:
            return moved
        # A transfer may share memory with its source, whatever `may_alias` says.
        with self.context():
            return jax.jit(_copy, out_shardings=shardings)(moved)

    def give_back(self, leaves: Any) -> Any:
        """The same arrays on the user's own mesh, where it has Explicit axes."""
        home = self._home
        if home is None or home == self.mesh:
            return leaves

        def back(leaf: Any) -> Any:
            sharding = getattr(leaf, "sharding", None)
            if not isinstance(sharding, NamedSharding):
                return leaf
            return move(leaf, NamedSharding(home, sharding.spec, memory_kind=sharding.memory_kind))

        return jax.tree.map(back, leaves)

    def to_host(self, array: Any) -> np.ndarray:
        """The whole array on every host. All hosts must call this together."""
        if not (is_local(array) or array.is_fully_replicated):
            with self.context():
                array = jax.jit(_copy, out_shardings=self.replicated)(array)
        with jax.transfer_guard_device_to_host("allow"):
            return np.asarray(array)

    def any_host(self, flag: bool) -> bool:
        """Whether the flag is set on any host. All hosts must call this together."""
        return bool(flag if self.hosts == 1 else from_each_host(np.int32(bool(flag))).any())

    def host_flags(self, flag: bool) -> jax.Array:
        """An array of each device's host's flag, made without a word between the hosts."""
        assert self.mesh is not None
        sharding = NamedSharding(self.mesh, P(self.mesh.axis_names))
        return jax.make_array_from_callback((self.mesh.size,), sharding, lambda _: np.full(1, flag))

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Refuse to go on unless every host has the same JSON value under each name."""
        if self.hosts == 1:
            return
        texts = [json.dumps(value, sort_keys=True, default=str) for value in settings.values()]
        if differing := _differing([zlib.crc32(text.encode()) for text in texts]):
            names = list(settings)
            raise ValueError(
                f"The hosts differ in {listing(names[i] for i in differing)}. Give every host the "
                "same data, seeds and global batch size; each reads its own rows by itself."
            )

    def check_equal(self, leaves: Sequence[Any]) -> None:
        """Refuse weights that differ between hosts: they would stay apart, unnoticed by JAX."""
        if self.hosts == 1:
            return
        self.agree({"the shapes of the weights": [np.shape(leaf) for leaf in leaves]})
        if differing := _differing([_checksum(leaf) for leaf in leaves]):
            raise ValueError(
                f"The hosts start from different weights: {len(differing)} of {len(leaves)} arrays "
                f"differ, the first of shape {np.shape(leaves[differing[0]])}. Build the model "
                "from the same seed on every host, not from jax.process_index()."
            )


def for_device(batch: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The numeric fields in the dtypes that devices hold, and the names of the other fields.

    Raises:
        ValueError: A field holds numbers that the device's dtype can't.
    """
    numeric: dict[str, Any] = {}
    host_fields = []
    for name, value in batch.items():
        if isinstance(value, jax.Array):
            numeric[name] = value
        elif (column := np.asarray(value)).dtype.kind in "OUSTMm":
            host_fields.append(name)
        else:
            numeric[name] = _narrow(name, column)
    return numeric, host_fields


def _narrow(name: str, column: np.ndarray) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(column.dtype.newbyteorder("="))
    if dtype == column.dtype:
        return column
    with np.errstate(over="ignore"):
        cast = column.astype(dtype)
    lost = cast != column if dtype.kind in "iu" else np.isinf(cast) & np.isfinite(column)
    if lost.any():
        raise ValueError(
            f"Field {name!r} holds {column[lost][0]}, which does not fit the device's {dtype}. "
            "Leave the field out with Dataset.select, map it to smaller numbers, or set "
            "JAX_ENABLE_X64=1."
        )
    if dtype.kind == "f" and column.size and _is_blurred(*np.atleast_1d(column, cast)):
        # Without the values, so that Python shows it once and not for every batch.
        warnings.warn(
            f"Field {name!r} is {column.dtype}, and the device's {dtype} can't tell its values "
            "apart. Subtract an offset or rescale it with Dataset.map, leave it out with "
            "Dataset.select, or set JAX_ENABLE_X64=1.",
            stacklevel=1,
        )
    return cast


def _is_blurred(column: np.ndarray, cast: np.ndarray) -> bool:
    """Whether rounding changes a feature's whole units, or a hundredth of its range."""
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduce(column, keepdims=True), np.fmax.reduce(column, keepdims=True)
        size, spread = np.maximum(-low, high), high - low
        gap = np.spacing(size.astype(cast.dtype))
        varies = spread > 1e-13 * size  # by more than float64's own rounding
        coarse = (gap > 1) | (varies & (gap > spread / 100))
    return bool(coarse.any() and (coarse & (cast != column) & np.isfinite(column)).any())


def on_own_mesh(leaves: Any) -> contextlib.AbstractContextManager[Any]:
    """Set the mesh that these weights live on, without which Flax can't make their optimizer."""
    return jax.set_mesh(_current_mesh(jax.tree.leaves(leaves)))


def batch_axis(mesh: Mesh) -> Any:
    """The mesh axis that rows are split over."""
    return next((name for name in ("data", "batch") if name in mesh.axis_names), mesh.axis_names[0])


def auto_twin(mesh: Mesh) -> Mesh:
    """The same devices and axis names, with shardings left to the compiler."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def local_slots(sharding: Sharding, batch_size: int) -> np.ndarray:
    """The rows that this host's devices hold, under a sharding of one axis."""
    if isinstance(sharding, NamedSharding):
        ways = np.prod([sharding.mesh.shape[axis] for axis in _axes(sharding.spec)], dtype=int)
        check_divides(batch_size, int(ways), "devices")
    held = np.zeros(batch_size, bool)
    for index in sharding.addressable_devices_indices_map((batch_size,)).values():
        held[index] = True
    return np.flatnonzero(held)


def assemble(
    rows: np.ndarray, slots: np.ndarray, batch_size: int, sharding: Sharding, axis: int = 0
) -> jax.Array:
    """A global array of `batch_size` rows along `axis`, of which this host has `slots`."""

    def piece(index: Any) -> np.ndarray:
        start, stop, _ = index[axis].indices(batch_size)
        first = int(np.searchsorted(slots, start))
        return rows[(*index[:axis], slice(first, first + stop - start), *index[axis + 1 :])]

    shape = (*rows.shape[:axis], batch_size, *rows.shape[axis + 1 :])
    return jax.make_array_from_callback(shape, sharding, piece)


def move(leaf: Any, sharding: Sharding) -> jax.Array:
    """`jax.device_put`, without its exchange of a host's own values among all the hosts."""
    with jax.set_mesh(None):
        if is_key(leaf) and not (is_local(leaf) and sharding.is_fully_addressable):
            return like(leaf, move(raw(leaf), sharding))
        if sharding.is_fully_addressable and not is_local(leaf) and leaf.is_fully_replicated:
            leaf = leaf.addressable_data(0)
        if sharding.is_fully_addressable or not is_local(leaf):
            return jax.device_put(leaf, sharding)
        value = np.asarray(leaf)
        value = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
        return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def is_local(leaf: Any) -> bool:
    """Whether no part of a value is on another host."""
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable


def is_key(leaf: Any) -> bool:
    """Whether this is a typed random key."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def raw(leaf: Any) -> Any:
    """A typed key's integers; any other value as it is."""
    with jax.set_mesh(None):
        return jax.random.key_data(leaf) if is_key(leaf) else leaf


def like(leaf: Any, data: jax.Array) -> jax.Array:
    """Undo `raw`."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf)) if is_key(leaf) else data


def from_each_host(value: Any) -> np.ndarray:
    """Every host's value, stacked. All hosts must call this together."""
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        return np.asarray(multihost_utils.process_allgather(np.asarray(value)))


def _differing(checksums: Sequence[int]) -> list[int]:
    table = from_each_host(np.array([*checksums, 0], np.uint32))
    return np.flatnonzero((table != table[0]).any(axis=0)).tolist()


def _checksum(leaf: Any) -> int:
    leaf = raw(leaf)
    if not is_local(leaf):
        if not leaf.is_fully_replicated:
            return 0
        leaf = leaf.addressable_data(0)
    return zlib.crc32(np.asarray(leaf).tobytes())


def _current_mesh(leaves: Iterable[Any]) -> Mesh | None:
    shardings = [getattr(leaf, "sharding", None) for leaf in leaves]
    named = [s for s in shardings if isinstance(s, NamedSharding) and isinstance(s.mesh, Mesh)]
    # A split weight ties the run to its mesh; a replicated one can move.
    split = [s for s in named if not s.is_fully_replicated]
    mesh: Any = (split or named)[0].mesh if named else jax.sharding.get_mesh()
    return None if mesh.empty else mesh


def _axes(spec: Iterable[Any]) -> set[Any]:
    return set(jax.tree.leaves(list(spec)))


def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)
