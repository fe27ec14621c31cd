"""Compiling without stale programs.

`jax.jit` knows a function by identity. That recompiles for each fresh `optax.adam(1e-3)`, and keeps
an old program when a number that the function reads has changed. Here every call of `fit`,
`evaluate` or `predict` traces anew, and only equal lowered programs share an executable.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.interpreters import partial_eval

from jaxdata._core.identity.walker import Snapshot, snapshot
from jaxdata._train.step import flat

# An executable holds a copy of the arrays that its function captured. Large ones are not kept.
_MAX_CONSTANT_BYTES = 1 << 20


@functools.lru_cache(32)
def _executable_of(key: Hashable) -> list:
    """Holds the executable of a lowered program, once that has been compiled.

    JAX's persistent cache is off by default. Without this one, a second `fit` of a small MLP
    would start in 2 s instead of 0.15.
    """
    return []


class Program:
    """A compiled `function(leaves, *inputs)`, for the length of one call of the public API.

    Args:
        build: Makes the function, for weights of a given structure and shardings.
        functions: The users' functions that it calls.
        donate: Whether it may overwrite `leaves`.
    """

    def __init__(self, build: Callable, functions: tuple, donate: bool) -> None:
        self._build, self._functions = build, functions
        self._donated = (0,) if donate else ()
        #: How often the function has been traced.
        self.traces = 0
        self._weights: tuple = ()

    def follow(self, structure: flat.Structure, leaves: flat.Leaves) -> None:
        """Take these weights from now on. Trace again if their types or a captured value differ."""
        weights = structure, [leaf.sharding for leaf in leaves], [*map(jax.typeof, leaves)]
        if weights != self._weights or self._sees_change():
            self._weights, self.function = weights, self._build(*weights[:2])
            self._by_shape: dict = {}
            self._captured: Snapshot | None = None
            #: The arguments, mesh and identity of the first program that was lowered.
            self._first: tuple = ()

    def __call__(self, leaves: flat.Leaves, *inputs: Any) -> Any:
        arrays, tree = jax.tree.flatten(inputs)
        shapes = tree, *[(array.shape, array.dtype) for array in arrays]
        with jax.transfer_guard_host_to_device("allow"):  # NumPy inputs are sent on purpose
            if shapes not in self._by_shape:
                self.traces += 1
                self._by_shape[shapes] = self._compile(jax.tree.map(_abstract, (leaves, *inputs)))
                # After tracing, so that what tracing changes, such as a counter, is no change.
                self._captured = self._captured or self._capture()
            return self._by_shape[shapes](leaves, *inputs)

    def missed_a_change(self) -> bool:
        """Whether the function now lowers to another program, though `follow` sees no reason."""
        if not self._first or self._sees_change():
            return False
        arguments, mesh, key = self._first
        with jax.set_mesh(mesh), jax.transfer_guard_host_to_device("allow"):
            return self._lower(self._build(*self._weights[:2]), arguments)[1] != key

    def _capture(self) -> Snapshot:
        return snapshot(self._functions, self._weights[0].graphdef)

    def _sees_change(self) -> bool:
        return self._captured is not None and self._captured != self._capture()

    def _compile(self, arguments: Any) -> Any:
        function, config = self.function, jax.config.values
        if config["jax_disable_jit"] or config["jax_debug_nans"] or config["jax_debug_infs"]:
            # Only `jit` can run a function op by op, and for that it needs the inputs undonated.
            return jax.jit(lambda *arrays: function(*jax.device_put(arrays)))
        lowered, key, shareable = self._lower(function, arguments)
        self._first = self._first or (arguments, jax.sharding.get_mesh(), key)
        kept = _executable_of(key) if shareable else []
        if not kept:
            kept.append(lowered.compile())
        return kept[0]

    def _lower(self, function: Callable, arguments: Any) -> tuple[Any, Hashable, bool]:
        """The lowered function, what identifies it, and whether that is all there is to it."""

        traced = jax.jit(
            lambda *arrays: function(*arrays),  # a new function, of which JAX has no trace
            out_shardings=getattr(function, "out_shardings", None),
            donate_argnums=self._donated,
        ).trace(*arguments)
        lowered = traced.lower()
        text, inputs = lowered.as_text(), jax.tree.leaves(arguments)
        key = (
            hashlib.sha256(text.encode()).digest(),
            # The text leaves out unused arguments, so it can't say which of two like fields is
            # read. With `keep_unused` it could, but JAX 0.12 then never frees the trace.
            used_inputs(traced.jaxpr),
            lowered.in_tree,
            lowered.out_tree,
            tuple(traced.jaxpr.in_avals + traced.jaxpr.out_avals),
            frozenset(getattr(x.sharding, "mesh", x.sharding) for x in inputs),
        )
        # Python callbacks, mutable arrays and hoisted constants are not in the text.
        opaque = "callback" in text or traced.jaxpr.effects or "jax.const" in text
        constant_bytes = sum(len(line) for line in text.splitlines() if 'dense<"0x' in line) // 2
        return lowered, key, not opaque and constant_bytes <= _MAX_CONSTANT_BYTES


def used_inputs(closed_jaxpr: Any) -> tuple[bool, ...]:
    """For each input of a traced function, whether any output depends on it."""
    return tuple(partial_eval.dce_jaxpr(closed_jaxpr.jaxpr, True)[1])


def _abstract(array: Any) -> jax.ShapeDtypeStruct:
    sharding = array.sharding if getattr(array, "committed", False) else None
    weak_type = getattr(array, "weak_type", False)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding, weak_type=weak_type)
