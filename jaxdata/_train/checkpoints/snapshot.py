"""A model's or optimizer's arrays by name, and their way to and from Orbax."""

import glob
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding

from jaxdata._core.errors import DataError, differing
from jaxdata._device.arrays import is_key, is_local, key_data, move, wrap_key

Trees = Mapping[str, Mapping[str, Any]]
RAW = object()
# Elements in one read. Orbax holds what it is reading more than twice.
_READ_SIZE = 1 << 22


class Snapshot:
    """The arrays of an NNX object, under names such as `layers.0.kernel`.

    Attributes:
        arrays: The arrays themselves, not copies.
        weights: Those that are not random state.
    """

    def __init__(self, owner: Any, selected: Any = True) -> None:
        self._owner = owner
        self._state = nnx.state(owner, nnx.All(selected, nnx.Not(nnx.Intermediate)))
        self.arrays: dict[str, Any] = {}
        self.weights = {}
        # Names stop at the variable: what Flax calls its insides changes between versions.
        found = jax.tree.leaves_with_path(self._state, lambda x: isinstance(x, nnx.Variable))
        for path, variable in found:
            leaves = jax.tree.leaves(variable)
            stem = jax.tree_util.keystr(path, simple=True, separator=".")
            for i, leaf in enumerate(leaves):
                name = f"{stem}.{i}" if len(leaves) > 1 else stem
                if name in self.arrays:
                    raise ValueError(f"Two weights are both named {name!r}; rename one.")
                self.arrays[name] = leaf
                if not (isinstance(variable, nnx.RngState) or is_key(leaf)):
                    self.weights[name] = leaf

    def describe(self) -> dict[str, str]:
        """Each array's dtype and shape, as `float32[3, 4]`."""
        return {k: f"{jax.typeof(x).dtype}{list(np.shape(x))}" for k, x in self.arrays.items()}

    def manifest(self, class_names: Mapping) -> dict[str, Any]:
        """What a checkpoint's manifest says of a model."""
        random = sorted(self.arrays.keys() - self.weights)
        return {"classes": class_names, "model": self.describe(), "random": random}

    def update(self, arrays: Mapping[str, Any]) -> None:
        """Put these arrays in the owner, in place of those of the same names."""
        leaves = [arrays.get(name, leaf) for name, leaf in self.arrays.items()]
        nnx.update(self._owner, jax.tree.unflatten(jax.tree.structure(self._state), leaves))


def difference(was: Mapping[str, str], now: Mapping[str, str]) -> str:
    """How two results of `describe` differ, in words; empty if they don't."""
    found = [
        f"{name} was {was.get(name, 'absent')}, now {now.get(name, 'absent')}"
        for name in differing(was, now)
    ]
    if len(found) > 4:
        found[4:] = [f"and {len(found) - 4} more"]
    return "; ".join(found)


def write(path: Any, trees: Trees) -> Callable[[], None]:
    """Begin to save named arrays, and give the call that waits for it, on any thread.

    Of a replicated array, one copy is written. The call raises unless Orbax can open every array.
    """
    import orbax.checkpoint as ocp

    def stored(leaf: Any) -> Any:
        data = key_data(leaf)
        # Orbax refuses one host's own device arrays in a run of several. Others it takes as they
        # are, where it would first copy a NumPy array.
        if isinstance(data, jax.Array) and not (is_local(data) and jax.process_count() > 1):
            return data
        return np.asarray(data, jax.typeof(data).dtype)

    def wait() -> None:
        checkpointer.close()
        try:
            handler.metadata(path)
        except Exception as error:  # TensorStore's faults come as plain Exceptions.
            raise OSError(
                f"{path} was written but can't be loaded: {error!s:.300}. Earlier checkpoints are "
                "whole. Pass another checkpoint_dir=."
            ) from error

    # Trained weights hardly compress, and trying takes cores from the input pipeline. Orbax finds
    # the parts of its OCDBT format with a glob, in which it does not escape the path.
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False, use_ocdbt=not glob.has_magic(str(path))
    )
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        checkpointer = ocp.AsyncCheckpointer(handler)
        checkpointer.save(path, args=ocp.args.PyTreeSave(jax.tree.map(stored, _filled(trees))))
    return wait


def load(folder: Any, manifest: Mapping, trees: Trees) -> dict[str, dict[str, Any]]:
    """A checkpoint's values of these arrays, each with the dtype and the sharding that it has now.

    In place of an array, `RAW` asks for the saved value in NumPy.
    """
    frozen = manifest.get("frozen") or {"names": ()}
    reads: dict[tuple, dict] = {}
    size = 0
    for part, arrays in _filled(trees).items():
        for name, leaf in arrays.items():
            shared = is_frozen(part, name, frozen["names"])
            source = folder.parent / frozen["folder"] if shared else folder
            size += np.size(leaf)
            reads.setdefault((source, size // _READ_SIZE), {}).setdefault(part, {})[name] = leaf
    loaded = {part: dict(arrays) for part, arrays in trees.items()}  # empty arrays are not stored
    for (source, _), some in reads.items():
        for part, arrays in read(source / "arrays", some).items():
            loaded[part] |= arrays
    return loaded


def is_frozen(part: str, name: str, names: Collection[str]) -> bool:
    """Whether a tree's array is among a model's frozen ones. An optimizer may use their names."""
    return part != "optimizer" and name in names


def read(path: Any, trees: Trees) -> Trees:
    """As `load`, in one read of one Orbax folder, however the arrays were sharded there."""
    import orbax.checkpoint as ocp

    def request(leaf: Any) -> Any:
        sharding = _sharding(leaf)
        if not sharding or sharding.is_fully_replicated or is_key(leaf):
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(dtype=leaf.dtype, sharding=sharding, global_shape=leaf.shape)

    def finish(leaf: Any, data: Any) -> Any:
        return data if leaf is RAW or isinstance(data, jax.Array) else place(leaf, data)

    requests = jax.tree.map(request, trees)
    arguments = ocp.args.PyTreeRestore(
        jax.tree.map(lambda _: 0, trees), restore_args=requests, partial_restore=True
    )
    with jax.set_mesh(None), jax.transfer_guard("allow"), ocp.PyTreeCheckpointer() as checkpointer:
        try:
            loaded = checkpointer.restore(path, args=arguments)
        except Exception as error:  # TensorStore's faults come as plain Exceptions.
            raise DataError(
                f"{path} can't be read: {error!s:.300}. If it is damaged, remove {path.parent} "
                "to use the checkpoint before it."
            ) from error
    return jax.tree.map(finish, trees, loaded)


def place(leaf: Any, data: Any) -> jax.Array:
    """A copy of the data that can stand in for an array: of its dtype, and on its devices."""
    sharding = _sharding(leaf)
    with jax.set_mesh(None), jax.transfer_guard("allow"), np.errstate(over="raise"):
        value = wrap_key(leaf, data if is_key(leaf) else np.array(data, jax.typeof(leaf).dtype))
        return jax.block_until_ready(move(value, sharding) if sharding else jnp.asarray(value))


def _sharding(leaf: Any) -> Any:
    """None for an array that is free to move between devices, and must stay so."""
    sharding: Any = getattr(leaf, "sharding", None)
    # A model from `nnx.eval_shape` has no sharding, or one on a mesh without devices.
    if isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else NamedSharding(mesh, sharding.spec)
    return sharding if getattr(leaf, "committed", True) else None


def _filled(trees: Trees) -> Trees:
    """Without empty arrays, which Orbax refuses."""
    return {
        part: {name: leaf for name, leaf in arrays.items() if 0 not in np.shape(leaf)}
        for part, arrays in trees.items()
    }
