"""A quick, bounded look at the Python values that functions can read.

Between calls of `fit`, `evaluate` and `predict` nothing rests on it, as each traces anew. Tracing
is too slow for every callback or every call of a `make_train_step`, so there this decides.
docs/training.md states its reach.
"""

import argparse
import collections
import contextlib
import dataclasses
import dis
import functools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

_MAX_VALUES, _MAX_ITEMS, _MAX_ELEMENTS = 4096, 256, 16384
_PLAIN = frozenset({type(None), bool, int, str, bytes})
_LIBRARY_FOLDERS = tuple(
    folder + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)
# Methods that run without being named in the user's code.
_IMPLIED = (
    "__call__",
    "__getitem__",
    "__getattr__",
    "setup",
    "train",
    "eval",
    "set_view",
    "update",
)
# With these, code can read attributes that it does not name.
_DYNAMIC = ("getattr", "vars", "__dict__")


@dataclasses.dataclass(frozen=True)
class Captured:
    """Equal to an earlier one if nothing within reach has changed."""

    tokens: tuple[Any, ...]
    #: Held so that no other object can take an `id` that is among the tokens.
    objects: list[Any] = dataclasses.field(compare=False, repr=False)


def captured(*roots: Any) -> Captured:
    """The values reachable from these functions and objects, nearest first."""
    tokens: list[Any] = []
    seen: dict[int, Any] = {}
    queue = collections.deque(roots)
    names = dict.fromkeys(_IMPLIED)  # a dict for its order
    namespaces: list[tuple[Mapping[str, Any], set[str]]] = []
    while queue and len(tokens) < _MAX_VALUES:
        value = queue.popleft()
        if type(value) in _PLAIN:
            tokens.append((type(value), value))
        elif isinstance(value, float | complex | np.generic):
            tokens.append((type(value), repr(value)))
        elif id(value) in seen:
            tokens.append(seen[id(value)][0])
        else:
            seen[id(value)] = len(seen), value
            token, parts, namespace = _open(value)
            tokens.append((token, len(parts)))
            queue += parts
            if namespace:
                namespaces.append((namespace, set()))
            if isinstance(value, types.FunctionType) and _is_users(value):
                names |= _names(value.__code__)[1]
        if not queue:
            queue += _named(namespaces, names)
    return Captured(tuple(tokens), list(seen.values()))


def static_parts(objects: Any) -> list[Any]:
    """The classes of Flax objects, and the functions and settings that they hold."""
    nodes = list(nnx.iter_graph(objects))
    # What holds weights changes at each step, and is an argument of the program anyway.
    weights = nnx.Pytree | nnx.Variable | jax.Array | np.ndarray
    holders = {p[:i] for p, node in nodes if isinstance(node, weights) for i in range(len(p))}
    parts = {}
    for path, node in nodes:
        if isinstance(node, nnx.Pytree):
            parts[id(type(node))] = type(node)
            for name, part in _attributes(node).items():
                if type(part) not in _PLAIN and (*path, name) not in holders:
                    parts[id(part)] = part
    return [part for part in parts.values() if not isinstance(part, weights)]


def _named(
    namespaces: Iterable[tuple[Mapping[str, Any], set[str]]], names: Mapping[str, None]
) -> Iterator[Any]:
    """The members that the code names. The rest, such as a trainer's log, may change freely."""
    dynamic = any(name in names for name in _DYNAMIC)
    for namespace, done in namespaces:
        whole = dynamic and len(namespace) <= _MAX_ITEMS
        for name in namespace if whole else names:
            if name in namespace and name not in done and (name in names or name[:2] != "__"):
                done.add(name)
                yield namespace[name]


#: A value's own token, its parts, and its members that count only where code names them.
_Opened = tuple[Any, list[Any], Mapping[str, Any]]


def _open(value: Any) -> _Opened:
    match value:
        case types.FunctionType():
            return id(value), _function_parts(value), {}
        case type() if not _is_library(value.__module__):
            return id(value), list(value.__bases__), vars(value)
        case types.ModuleType() if not _is_library(value.__name__):
            return id(value), [], vars(value)
        case type() | types.ModuleType():
            return id(value), [], {}
        case np.ndarray():
            sample = value.flat[:: max(1, value.size // _MAX_ELEMENTS)].tobytes()
            identity = value.size > _MAX_ELEMENTS and id(value)
            return (identity, value.shape, value.dtype, sample), [], {}
        case Mapping() | tuple() | list() | set() | frozenset() | collections.deque():
            if len(value) > _MAX_ITEMS:
                return id(value), [], {}
            values = value.values() if isinstance(value, Mapping) else ()
            return type(value), [type(value), *value, *values], {}
    return _open_instance(value)


def _function_parts(function: types.FunctionType) -> list[Any]:
    parts = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            parts.append(cell.cell_contents)
    if _is_users(function):
        parts += map(function.__globals__.get, _names(function.__code__)[0])
    return parts


def _open_instance(value: Any) -> _Opened:
    kind = type(value)
    match value:
        case types.MethodType():
            return kind, [value.__func__, value.__self__], {}
        case functools.partial():
            return kind, [value.func, value.args, value.keywords], {}
        case staticmethod(__func__=inner) | classmethod(__func__=inner) | property(fget=inner):
            return kind, [inner], {}
        case nnx.Variable():
            return kind, [value.get_raw_value()], {}
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    is_record = isinstance(value, argparse.Namespace | types.SimpleNamespace)
    is_users = not _is_library(kind.__module__)
    if is_record or packages & {"flax", "optax"} or (is_users and dataclasses.is_dataclass(value)):
        return kind, [kind, _attributes(value)], {}
    return (id(value), [kind], _attributes(value)) if is_users else (id(value), [], {})


def _attributes(value: Any) -> Mapping[str, Any]:
    state: Any = object.__getstate__(value)  # the `__dict__` or None, in a pair if there are slots
    found = (state[0] or {}) | state[1] if isinstance(state, tuple) else state or {}
    # Without Flax's notes on the object.
    return {name: part for name, part in found.items() if not name.startswith("_pytree__")}


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[dict[str, None], dict[str, None]]:
    """The globals that code loads, and all the names in it. Inner functions count."""
    loads = (op for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    loaded, names = dict.fromkeys(op.argval for op in loads), dict.fromkeys(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            loaded |= _names(constant)[0]
            names |= _names(constant)[1]
    return loaded, names


def _is_users(function: types.FunctionType) -> bool:
    return not _is_library(function.__globals__.get("__name__"))


@functools.cache
def _is_library(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package in ("jaxdata", "jax", "flax", "optax", *sys.builtin_module_names):
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and path.startswith(_LIBRARY_FOLDERS)
