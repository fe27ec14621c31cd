"""Flax objects as a fixed structure and a flat list of arrays, which `jax.jit` takes quickly."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdata._device.arrays import is_key

Leaves = list[Any]


def check_model(model: Any) -> None:
    """Refuse what is not an NNX module."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be a flax.nnx.Module, got {type(model).__name__}. Wrap a Linen module "
            "with jaxdata.from_linen(module, example, rngs=nnx.Rngs(0))."
        )


class Structure(NamedTuple):
    """Everything about some Flax objects except their arrays."""

    graphdef: Any
    treedef: Any

    def __hash__(self) -> int:
        # `jax.jit` hashes this at every call, and a graphdef's hash takes as long as a small step.
        return hash(self.treedef)

    def merge(self, leaves: Leaves) -> Any:
        """New objects around these arrays."""
        return nnx.merge(self.graphdef, self.treedef.unflatten(leaves))

    def update(self, objects: Any, leaves: Leaves) -> None:
        """Put these arrays into the objects."""
        nnx.update(objects, self.treedef.unflatten(leaves))

    def indices(self, kind: Any) -> list[int]:
        """Which of the arrays are those of a kind of variable."""
        numbered = self.treedef.unflatten(range(self.treedef.num_leaves))
        return jax.tree.leaves(nnx.filter_state(numbered, kind))

    def leaves_after(self, objects: Any, before: Leaves) -> Leaves:
        """The arrays of merged objects that a step has changed, typed as they were before."""
        old = _by_path(self.treedef.unflatten(before))
        new = _by_path(nnx.state(objects))
        # What `sow` records is for the loss to read, and does not outlive the step.
        sown = _by_path(nnx.state(objects, nnx.Intermediate))
        if changed := (old.keys() - new) | (new.keys() - old - sown.keys()):
            raise ValueError(
                f"The step added or removed the variable {_name(changed.pop())}. "
                "A compiled step can only change values: make every variable in __init__."
            )
        return [_typed_as_before(path, new[path], leaf) for path, leaf in old.items()]


def split(objects: Any) -> tuple[Structure, Leaves]:
    """The structure and the arrays of Flax objects."""
    graphdef, state = nnx.split(objects)
    leaves, treedef = jax.tree.flatten(state)
    return Structure(graphdef, treedef), leaves


class Variables:
    """Reads and writes the arrays of Flax objects, for as long as their structure stays.

    `nnx.split` and `nnx.update` take longer than a small model's step. Where each array has a
    variable of its own, as it nearly always does, this goes straight to the variables. It does
    not refer to the objects, so they can be freed.
    """

    def __init__(self, objects: Any) -> None:
        self.structure = split(objects)[0]
        own = {id(node) for _, node in nnx.iter_graph(objects) if isinstance(node, nnx.Variable)}
        self._variables = jax.tree.leaves(nnx.state(objects), lambda node: id(node) in own)
        self._direct = own.issuperset(map(id, self._variables)) and jax.tree_util.all_leaves(
            variable.get_raw_value() for variable in self._variables
        )

    def read(self, objects: Any) -> Leaves:
        """The arrays that the objects hold now."""
        if not self._direct:
            return split(objects)[1]
        return [variable.get_raw_value() for variable in self._variables]

    def write(self, objects: Any, leaves: Leaves) -> None:
        """Put these arrays into the objects."""
        if not self._direct:
            self.structure.update(objects, leaves)
            return
        for variable, leaf in zip(self._variables, leaves, strict=True):
            variable.set_raw_value(leaf)


def identical(these: list, those: list) -> bool:
    """Whether two lists hold the very same objects."""
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _by_path(state: Any) -> dict:
    return dict(jax.tree.leaves_with_path(state))


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path[1:], simple=True, separator=".").removesuffix(".value")


def _typed_as_before(path: Any, new: Any, old: Any) -> Any:
    if new is old or is_key(old):
        return new
    new = jnp.asarray(new)
    rounds = jnp.issubdtype(new.dtype, jnp.inexact) and not jnp.issubdtype(old.dtype, jnp.inexact)
    if new.shape != old.shape or rounds:
        raise ValueError(
            f"The step changed {_name(path)} from {old.dtype}{list(old.shape)} to "
            f"{new.dtype}{list(new.shape)}. Give it that shape and dtype from the start."
        )
    return new.astype(old.dtype)
