"""Telling whether two sets of Python objects would be traced into the same program.

`jax.jit` knows a function by identity. That recompiles for each fresh `optax.adam(1e-3)`, and keeps
a stale program when a number that the function reads has changed. A signature holds the code of
library closures, the identity of users' functions, and the values that either can read.
"""

import argparse
import collections
import dataclasses
import dis
import functools
import os
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxdata._core.dataset import Dataset
from jaxdata._core.stream.stream import Stream

T = TypeVar("T")

_PLAIN = frozenset({type(None), bool, int, str, bytes})
# Packages whose objects are no more than their attributes.
_BY_VALUE = ("jaxdata", "optax", "flax")
_LIBRARIES = (*_BY_VALUE, "jax", "jaxlib", "numpy", "builtins")
_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
# Methods that run without being named in the user's code.
_IMPLIED = {
    "__call__",
    "__getitem__",
    "__getattr__",
    "setup",
    "train",
    "eval",
    "set_view",
    "update",
}
# With these, code can read attributes that it does not name.
_DYNAMIC = {"getattr", "vars", "__dict__"}
_MAX_OBJECTS = 200_000
_SMALL_ARRAY = 16384
_KEPT_PROGRAMS = 32

_programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


def signature(*objects: Any) -> Hashable:
    """A value that is equal for objects that trace alike."""
    walk = _Walk()
    try:
        walk.each(objects)
        walk.finish()
    except (_TooLargeError, RecursionError):
        return object()  # equal to nothing: compiling again is slow, but never wrong
    return tuple(walk.tokens)


def remembered(key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gave when it was last called under this key, if that was recently."""
    with _lock:
        program = _programs.pop(key, None) or make()
        _programs[key] = program
        if len(_programs) > _KEPT_PROGRAMS:
            _programs.popitem(last=False)
        return program


class _TooLargeError(Exception):
    pass


class _Identity:
    """Compares by identity, and keeps the object alive so that its id is not used again."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


@functools.cache
def _is_library(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package in _LIBRARIES or package in sys.builtin_module_names:
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and path.startswith(tuple(f + os.sep for f in _FOLDERS))


@functools.lru_cache(4096)
def _mentions(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that code reads, and all the names in it. Inner functions count."""
    loads = [op for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    read, names = frozenset(op.argval for op in loads), frozenset(code.co_names)
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            inner = _mentions(const)
            read, names = read | inner[0], names | inner[1]
    return read, names


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for owner in type(value).__mro__:
        for name, slot in vars(owner).items():
            if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__"):
                found[name] = getattr(value, name, None)
    found.pop("_pytree__state", None)  # Flax's note of the trace that made the object
    return found


class _Walk:
    """Flattens objects into hashable tokens."""

    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self._names = set(_IMPLIED)
        self._unread: list[tuple[str, Any]] = []
        self._seen: dict[int, tuple[int, Any]] = {}

    def finish(self) -> None:
        """Visit the members of users' objects, classes and modules that the code seen names.

        The rest, such as a trainer's log, may change without changing the program.
        """
        while ready := [member for member in self._unread if self._is_read(member[0])]:
            self._unread = [member for member in self._unread if not self._is_read(member[0])]
            self.each(ready)

    def _is_read(self, name: str) -> bool:
        return name in self._names or (name[:2] != "__" and not self._names.isdisjoint(_DYNAMIC))

    def each(self, values: Iterable[Any]) -> None:
        for value in values:
            self.visit(value)
        self.tokens.append(...)

    def visit(self, value: Any) -> None:
        kind, add = type(value), self.tokens.append
        if kind in _PLAIN:
            add((kind, value))
        elif isinstance(value, float | complex | np.generic):
            add((kind, repr(value)))
        elif isinstance(value, tuple):
            self.visit(kind)
            self.each(value)
        elif id(value) in self._seen:
            add(self._seen[id(value)][0])
        elif len(self.tokens) > _MAX_OBJECTS:
            raise _TooLargeError
        else:
            self._seen[id(value)] = len(self._seen), value
            self._expand(value)

    def _expand(self, value: Any) -> None:
        add = self.tokens.append
        if isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, np.ndarray | jax.Array):
            self._array(value)
        elif isinstance(value, types.ModuleType | Dataset | Stream):
            add(_Identity(value))
            if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
                self._unread += vars(value).items()
        elif isinstance(value, types.MethodType):
            self.each((types.MethodType, value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self.each((type(value), value.func, value.args, value.keywords))
        elif isinstance(value, staticmethod | classmethod):
            self.visit(value.__func__)
        elif isinstance(value, property):
            self.visit(value.fget)
        elif isinstance(value, nnx.Variable):
            self.each((type(value), value.get_raw_value()))
        elif isinstance(value, Mapping):
            self.each((type(value), *value.items()))
        elif isinstance(value, list | set | frozenset | collections.deque):
            self.each((type(value), *value))
        else:
            self._object(value)

    def _class(self, kind: type) -> None:
        self.tokens.append(_Identity(kind))
        for owner in kind.__mro__:
            if not _is_library(owner.__module__):
                self._unread += vars(owner).items()

    def _function(self, function: types.FunctionType) -> None:
        library = _is_library(function.__globals__.get("__name__"))
        self.tokens.append(_Identity(function.__code__ if library else function))
        read: list[Any] = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            try:
                read.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                read.append(None)
        if not library:
            global_names, names = _mentions(function.__code__)
            self._names |= names
            read += [function.__globals__.get(name) for name in sorted(global_names)]
        self.each(read)

    def _array(self, array: np.ndarray | jax.Array) -> None:
        add = self.tokens.append
        if isinstance(array, np.ndarray):
            if array.size > _SMALL_ARRAY or array.dtype == object:
                add(_Identity(array))
            sample = array.flat[:: max(1, array.size // _SMALL_ARRAY)]
            add((array.shape, array.dtype, sample.tobytes()))
        elif (
            isinstance(array, jax.core.Tracer)
            or array.size > _SMALL_ARRAY
            or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
            or array.is_deleted()
            or not array.is_fully_addressable
        ):
            add(_Identity(array))
        else:
            add((jax.typeof(array), np.asarray(array).tobytes()))

    def _object(self, value: Any) -> None:
        kind = type(value)
        module = str(kind.__module__)
        by_value = (
            module.partition(".")[0] in _BY_VALUE
            or dataclasses.is_dataclass(value)
            or isinstance(value, argparse.Namespace | types.SimpleNamespace)
        )
        if not by_value and _is_library(module):
            try:
                hash(value)
            except TypeError:
                pass
            else:
                self.tokens.append((kind, value))
                return
        attributes = _attributes(value)
        if not by_value or not (attributes or dataclasses.is_dataclass(value)):
            self.tokens.append(_Identity(value))
        if not by_value and not any(_is_library(base.__module__) for base in kind.__mro__[:-1]):
            self._unread += attributes.items()
            attributes = {}
        self.each((kind, *attributes.items()))
