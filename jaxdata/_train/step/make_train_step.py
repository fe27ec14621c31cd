"""`make_train_step`: the step of `fit`, for a loop of the user's own."""

import itertools
import operator
import weakref
from typing import Any

import jax
from flax import nnx

from jaxdata._train.metrics import ROWS, SKIPPED, UNLABELLED
from jaxdata._train.step import flat
from jaxdata._train.step.captured import captured
from jaxdata._train.step.diagnosis import device_fields, noting_host_fields
from jaxdata._train.step.step import Arrays, Loss, Preprocess, Step, TrainStep, check_functions


def make_train_step(loss: Loss | None = None, *, preprocess: Preprocess | None = None) -> TrainStep:
    """A compiled `step(model, optimizer, batch, key) -> {name: scalar}` for your own loop.

    It updates the model and the `nnx.Optimizer` in place. Given the key
    `jax.random.fold_in(jax.random.key(seed), step)` it does what `fit` does at that step. It never
    waits for the device, so it does not check that the loss is finite.

    Args:
        loss: `loss(model, batch, key)`, giving one value per example and optionally a dict of such
            metrics. By default `losses.cross_entropy` on `X` and `y`.
        preprocess: `preprocess(batch, key)`, compiled into the step.
    """
    check_functions(loss=loss, preprocess=preprocess)
    plain = Step(loss, preprocess)
    # Captured values are an argument, so that a changed number is traced anew.
    compiled = jax.jit(lambda _, *arguments: plain(*arguments), static_argnums=(0, 1))
    layouts: weakref.WeakKeyDictionary[Any, _Layout] = weakref.WeakKeyDictionary()

    def train_step(model: Any, optimizer: Any, batch: Any, key: Any) -> Arrays:
        flat.check_model(model)
        if not isinstance(optimizer, nnx.Optimizer):
            raise TypeError(
                "optimizer must be an nnx.Optimizer, as in nnx.Optimizer(model, optax.adam(1e-3), "
                f"wrt=nnx.Param); got {type(optimizer).__name__}."
            )
        known = layouts.get(optimizer)
        if known is None or not known.holds(model, optimizer):
            known = layouts[optimizer] = _Layout(model, optimizer)
        structure, leaves = known.split(model, optimizer)
        numeric, host_fields = device_fields(batch)
        with noting_host_fields(host_fields):
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves[:1]):
                # The caller, such as `fit`, is tracing, and must not get an earlier trace.
                leaves, metrics = plain(structure, leaves, numeric, key)
            else:
                values = captured(loss, preprocess, type(model))
                leaves, metrics = compiled(values, structure, leaves, numeric, key)
        known.update(model, optimizer, structure, leaves)
        return {k: v for k, v in metrics.items() if k not in (ROWS, UNLABELLED, SKIPPED)}

    return train_step


class _Layout:
    """Where a model and its optimizer keep their arrays, for as long as no attribute is rebound.

    `nnx.split` and `nnx.update` take longer than a small model's step. Comparing every attribute
    with what it was takes microseconds. This refers to neither object, so both can be freed.
    """

    def __init__(self, *objects: Any) -> None:
        self._structure, leaves = flat.split(objects)
        self._variables = flat.variables(objects, leaves)
        if not all(isinstance(leaf, jax.Array) for leaf in leaves):
            self._variables = None
        self._owners = [weakref.ref(each) for each in objects]
        self._containers: dict[int, Any] = {}
        self._collect(objects, set())
        self._contents = self._read()

    def _collect(self, node: Any, seen: set[int]) -> None:
        """Note every dict and list that the structure depends on."""
        if id(node) in seen:
            return
        seen.add(id(node))
        if isinstance(node, nnx.Variable):
            self._containers[id(node)] = node._var_metadata
            return
        if isinstance(node, dict | list):
            self._containers[id(node)] = node
        if isinstance(node, dict | list | tuple):
            parts = list(node.values() if isinstance(node, dict) else node)
        elif isinstance(node, nnx.Pytree) or not jax.tree_util.all_leaves([node]):
            parts = [vars(node)] if hasattr(node, "__dict__") else jax.tree.leaves(node)
        else:
            return
        for part in parts:
            self._collect(part, seen)

    def _read(self) -> list[Any]:
        containers = self._containers.values()
        values = [each.values() for each in containers if isinstance(each, dict)]
        return list(itertools.chain.from_iterable([*containers, *values]))

    def holds(self, *objects: Any) -> bool:
        """Whether these are the same objects, made of the same parts."""
        now = self._read()
        return (
            all(owner() is each for owner, each in zip(self._owners, objects, strict=True))
            and len(now) == len(self._contents)
            and all(map(operator.is_, now, self._contents))
        )

    def split(self, *objects: Any) -> tuple[flat.Structure, flat.Leaves]:
        """As `flat.split`."""
        if self._variables is None:
            return flat.split(objects)
        return self._structure, [variable.get_raw_value() for variable in self._variables]

    def update(self, model: Any, optimizer: Any, structure: flat.Structure, leaves: Any) -> None:
        """As `Structure.update`."""
        if self._variables is None:
            structure.update((model, optimizer), leaves)
            return
        for variable, leaf in zip(self._variables, leaves, strict=True):
            variable.set_raw_value(leaf)
