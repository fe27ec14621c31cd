"""Where arrays live: the mesh, each host's share of a batch, and agreement between hosts."""

import functools
import json
import math
import zlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jaxdata._core.errors import listing
from jaxdata._core.stream.stream import check_divides
from jaxdata._device.arrays import assemble, is_local, key_data, local_copy, move

_BATCH_AXES = "data", "batch", "replica", "fsdp"


class Placement:
    """The devices of one run.

    The mesh is the one given, else the one the weights live on, else the one set with
    `jax.set_mesh`, else all devices in a row. Work runs on a twin of it with Auto axes, because
    ordinary indexing fails under Explicit ones.

    Attributes:
        home: The user's own mesh, if there is one.
        mesh: The twin; `None` when there is one device and no mesh was asked for.
        count: The number of ways a batch is split.
        replicated: The sharding of arrays that every device holds whole.
        hosts: The number of processes that take part.
        is_main: Whether this process is the one that prints.
    """

    def __init__(self, mesh: Mesh | None, weights: Any = ()) -> None:
        if not isinstance(mesh, Mesh | None):
            raise TypeError(
                f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh gives; got {mesh!r:.80}."
            )
        self.home = mesh or _mesh_of(weights)
        self.mesh: Mesh | None = None
        self.replicated: Any = jax.sharding.make_single_device_sharding(jax.devices()[0])
        self.count = 1
        if self.home or jax.device_count() > 1:
            mesh = self.home or Mesh(np.array(jax.devices()), ("data",))
            self.mesh = mesh.update(axis_types=(AxisType.Auto,) * mesh.devices.ndim)
            self.replicated = NamedSharding(self.mesh, P())
            self.count = math.prod(map(mesh.shape.get, batch_axes(mesh)))
        processes = {device.process_index for device in self.replicated.device_set}
        self.hosts = len(processes)
        self.is_main = jax.process_index() == min(processes)
        if processes != {jax.process_index()} and self.hosts != jax.process_count():
            raise ValueError(
                f"The mesh has devices of hosts {sorted(processes)} out of {jax.process_count()}. "
                "Use devices of every host, or of this host alone."
            )

    def context(self) -> AbstractContextManager:
        """What compiled steps must run under; it overrides the caller's `jax.set_mesh`."""
        return jax.set_mesh(self.mesh)

    def batch_sharding(self, stacked: bool = False) -> Sharding:
        """The sharding of a batch, or of several that are `stacked` along a first axis."""
        if self.mesh is None:
            return self.replicated
        axes = batch_axes(self.mesh)
        return NamedSharding(self.mesh, P(None, axes) if stacked else P(axes))

    def slots(self, batch_size: int) -> np.ndarray:
        """The rows of each batch that this host's devices hold, in rising order."""
        return local_slots(self.batch_sharding(), batch_size)

    def put_batch(self, batch: Any, stacked: bool = False) -> Any:
        """This host's `slots` of a batch, as a compiled program takes them."""
        if self.mesh is None and jax.default_backend() == "cpu":
            return batch  # nothing to overlap, and a program takes NumPy faster than device_put
        sharding = self.batch_sharding(stacked)
        if self.hosts == 1:
            return jax.device_put(batch, sharding)
        share = Fraction(len(self.slots(self.count)), self.count)
        return jax.tree.map(lambda rows: assemble(rows, sharding, share, int(stacked)), batch)

    def sharding_of(self, leaf: Any) -> Any:
        """Where a leaf of the model or optimizer belongs: split as the user split it, or whole."""
        sharding = _named_sharding(leaf)
        if sharding and self.mesh and _axes(sharding) <= set(self.mesh.axis_names):
            return sharding.update(mesh=self.mesh)
        if not sharding or not self.mesh or sharding.is_fully_replicated:
            return self.replicated
        raise ValueError(
            f"A weight of shape {leaf.shape} is sharded as {sharding.spec}, but the mesh has the "
            f"axes {listing(self.mesh.axis_names)}. Pass the mesh it is sharded over, or none."
        )

    def place(self, leaves: list, *, copy: bool = False) -> list:
        """The leaves on the mesh; with `copy`, as new arrays that may be donated."""
        shardings = [*map(self.sharding_of, leaves)]
        moved = [
            leaf if getattr(leaf, "committed", False) and leaf.sharding == to else move(leaf, to)
            for leaf, to in zip(leaves, shardings, strict=True)
        ]
        # A transfer may share memory with its source, whatever `may_alias` says.
        return self._copy(moved, shardings) if copy else moved

    def _copy(self, arrays: Any, shardings: Any) -> Any:
        with self.context():
            return jax.jit(_copy_all, out_shardings=shardings)(arrays)

    def give_back(self, leaves: list) -> list:
        """Placed arrays on the user's own mesh, where that has Explicit axes."""
        if self.home in (None, self.mesh):
            return leaves
        return [move(leaf, self.sharding_of(leaf).update(mesh=self.home)) for leaf in leaves]

    def to_host(self, array: Any) -> np.ndarray:
        """The whole array on every host. All hosts must call this together."""
        if not (is_local(array) or array.is_fully_replicated):
            array = self._copy(array, self.replicated)
        with jax.transfer_guard_device_to_host("allow"):
            return np.asarray(array)

    def any_host(self, flag: bool) -> bool:
        """Whether the flag is set on any host. All hosts must call this together."""
        return flag if self.hosts == 1 else bool(from_each_host(np.int32(flag)).any())

    def differing(self, values: list) -> list[int]:
        """The places at which the hosts have other JSON values. All must call this together."""
        if self.hosts == 1:
            return []
        texts = [json.dumps(value, sort_keys=True, default=str) for value in [*values, 0]]
        table = from_each_host(np.array([zlib.crc32(text.encode()) for text in texts], np.uint32))
        return np.flatnonzero((table != table[0]).any(axis=0)).tolist()

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Refuse to go on unless every host has the same JSON value under each name."""
        if differing := self.differing(list(settings.values())):
            raise ValueError(
                f"The hosts differ in {listing(list(settings)[i] for i in differing)}. Give every "
                "host the same data, seeds and global batch size; each reads its own rows."
            )

    def check_equal(self, leaves: list) -> None:
        """Refuse weights that differ between hosts: they would stay apart, unnoticed by JAX."""
        if self.hosts == 1:
            return
        self.agree({"the shapes of the weights": [*map(np.shape, leaves)]})
        if differing := self.differing([*map(checksum, leaves)]):
            raise ValueError(
                f"The hosts start from different weights: {len(differing)} of {len(leaves)} arrays "
                f"differ, the first of shape {np.shape(leaves[differing[0]])}. Build the model "
                "from the same seed on every host, not from jax.process_index()."
            )


def on_own_mesh(weights: Any) -> AbstractContextManager:
    """Set the mesh that these weights live on, without which Flax can't make their optimizer."""
    return jax.set_mesh(_mesh_of(weights))


def batch_axes(mesh: Mesh) -> tuple:
    """The mesh axes that rows are split over."""
    return tuple(name for name in mesh.axis_names if name in _BATCH_AXES) or mesh.axis_names[:1]


@functools.lru_cache
def local_slots(sharding: Sharding, batch_size: int) -> np.ndarray:
    """The rows that this host's devices hold, under a sharding of one axis."""
    if isinstance(sharding, NamedSharding):
        ways = math.prod(sharding.mesh.shape[axis] for axis in _axes(sharding))
        check_divides(batch_size, ways, "devices")
    held = np.zeros(batch_size, bool)
    for index in sharding.addressable_devices_indices_map((batch_size,)).values():
        held[index] = True
    return np.flatnonzero(held)


def from_each_host(value: Any) -> np.ndarray:
    """Every host's value, stacked. All hosts must call this together."""
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        return multihost_utils.process_allgather(np.asarray(value))


def checksum(leaf: Any) -> int:
    """A CRC of an array's bytes; 0 if this host has only a part of it."""
    leaf = local_copy(key_data(leaf))
    return zlib.crc32(np.ravel(leaf)) if is_local(leaf) else 0  # type: ignore[arg-type]


def _mesh_of(weights: Any) -> Mesh | None:
    """The mesh that the weights live on, or else the one set with `jax.set_mesh`."""
    shardings = filter(None, map(_named_sharding, jax.tree.leaves(weights)))
    concrete = [sharding for sharding in shardings if isinstance(sharding.mesh, Mesh)]
    # A split weight ties the run to its mesh; a replicated one can move.
    concrete.sort(key=lambda sharding: sharding.is_fully_replicated)
    mesh = concrete[0].mesh if concrete else jax.sharding.get_mesh()
    return None if mesh.empty else mesh


def _named_sharding(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _axes(sharding: NamedSharding) -> set:
    return set(jax.tree.leaves(list(sharding.spec)))


def _copy_all(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)
