"""Flax objects as a fixed structure and a flat list of arrays, which `jax.jit` takes quickly."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

Leaves = list[Any]


def check_model(model: Any) -> None:
    """Refuse what is not an NNX module."""
    if isinstance(model, nnx.Module):
        return
    linen = hasattr(model, "init") and hasattr(model, "apply")
    advice = " Wrap it: nnx.bridge.ToNNX(model, rngs=rngs).lazy_init(x)." if linen else ""
    raise TypeError(f"model must be a flax.nnx.Module, got {type(model).__name__}.{advice}")


@dataclasses.dataclass(frozen=True)
class Structure:
    """Everything about some Flax objects except their arrays."""

    graphdef: Any
    treedef: Any

    def merge(self, leaves: Sequence[Any]) -> Any:
        """New objects around these arrays."""
        return nnx.merge(self.graphdef, self.treedef.unflatten(leaves))

    def update(self, objects: Any, leaves: Sequence[Any]) -> None:
        """Put these arrays into the objects."""
        nnx.update(objects, self.treedef.unflatten(leaves))

    def indices(self, kind: Any) -> list[int]:
        """Which of the arrays are those of a kind of variable."""
        numbered = self.treedef.unflatten(range(self.treedef.num_leaves))
        return jax.tree.leaves(nnx.filter_state(numbered, kind))

    def leaves_after(self, objects: Any, before: Sequence[Any]) -> Leaves:
        """The arrays of merged objects that a step has changed, typed as they were before."""
        old = _by_path(self.treedef.unflatten(before))
        new = _by_path(nnx.state(objects))
        # What `sow` records is for the loss to read, and does not outlive the step.
        sown = _by_path(nnx.state(objects, nnx.Intermediate))
        if changed := (old.keys() - new.keys()) | (new.keys() - old.keys() - sown.keys()):
            raise ValueError(
                f"The step added or removed the variable {_name(next(iter(changed)))}. "
                "A compiled step can only change values: make every variable in __init__."
            )
        return [_like(path, new[path], leaf) for path, leaf in old.items()]


def split(objects: Any) -> tuple[Structure, Leaves]:
    """The structure and the arrays of Flax objects."""
    graphdef, state = nnx.split(objects)
    leaves, treedef = jax.tree.flatten(state)
    return Structure(graphdef, treedef), leaves


def variables(objects: Any, leaves: Leaves) -> list[nnx.Variable] | None:
    """The variable that holds each leaf, if every leaf has its own: the quick way to update."""
    held = {id(node) for _, node in nnx.iter_graph(objects) if isinstance(node, nnx.Variable)}
    found = jax.tree.leaves(nnx.state(objects), is_leaf=lambda x: isinstance(x, nnx.Variable))
    direct = len(found) == len(leaves) and all(
        id(variable) in held and variable.get_raw_value() is leaf
        for variable, leaf in zip(found, leaves, strict=True)
    )
    return found if direct else None


def _by_path(state: Any) -> dict[Any, Any]:
    return dict(jax.tree.leaves_with_path(state))


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path[1:], simple=True, separator=".").removesuffix(".value")


def _like(path: Any, new: Any, old: Any) -> Any:
    if new is old or jax.dtypes.issubdtype(old.dtype, jax.dtypes.extended):
        return new
    new = jnp.asarray(new)
    rounds = jnp.issubdtype(new.dtype, jnp.inexact) and not jnp.issubdtype(old.dtype, jnp.inexact)
    if new.shape != old.shape or rounds:
        raise ValueError(
            f"The step changed {_name(path)} from {old.dtype}{list(old.shape)} to "
            f"{new.dtype}{list(new.shape)}. Give it that shape and dtype from the start."
        )
    return new.astype(old.dtype)
