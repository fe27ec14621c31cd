"""Digests of functions, and of all that they can read.

The walk follows the user's own functions, classes and modules. An installed package's function
counts by its name and the arguments that made it, and its objects by what they pickle as.
"""

import collections
import contextlib
import copyreg
import dataclasses
import enum
import hashlib
import marshal
import re
import sys
from collections.abc import Iterable
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from jaxdata._core.identity.code import is_library, read_code
from jaxdata._core.identity.inputs import inputs_of
from jaxdata._core.source import Source
from jaxdata._core.transforms.builtin import BuiltinTransform
from jaxdata._core.view import View

#: Values under the names by which messages call them.
Labelled = Iterable[tuple[str, Any]]

_PLAIN = {type(None), bool, int, float, complex, str, bytes}
# Within one process, only these packages' objects are looked into. The others count by `id`.
_OPENED = re.compile(
    r"(builtins|collections|functools|types|argparse|numpy|flax|optax|ml_collections)\b"
    r"|jaxdata\.(?!_core|_sources)"
)
# With these, code can read attributes that it does not name.
_DYNAMIC = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller"}
# Where a tokenizer of `transformers` was loaded from, its notes to itself, and its special
# tokens, which are text or objects depending on how it was saved.
_TOKENIZER_NOTES = re.compile(r"name_or_path|init_kwargs|cache|.*_(file|warnings|tokens_map)")


class NoDigestError(ValueError):
    """A part that can't be known by its content."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Equal to an earlier one of this process if nothing that the functions read has changed."""

    digests: tuple[str, ...]
    #: Held so that no other object can take an `id` that was digested.
    objects: Any = dataclasses.field(compare=False, repr=False)


def digests(parts: Labelled) -> dict[str, str]:
    """A digest for each part and each variable that it reads, the same in every process.

    Raises:
        NoDigestError: One of them can't be digested.
    """
    return _Walker(live=False).walk(parts)


def snapshot(*values: Any) -> Snapshot:
    """What these functions and objects read now. Anything that can't be digested counts by `id`."""
    walker = _Walker(live=True)
    return Snapshot(tuple(walker.walk([("", values)]).values()), walker.seen)


class _Walker:
    def __init__(self, live: bool) -> None:
        self._live = live
        #: The number and the value of each `id` that has been met.
        self.seen: dict[int, tuple[int, Any]] = {}
        self._queue: collections.deque[tuple[str, Any]] = collections.deque()
        self._names: set[str] = set()
        #: Members that count only once code names them. A trainer's log may change freely.
        self._members: list[dict[str, Any]] = []

    def walk(self, parts: Labelled) -> dict[str, str]:
        hashes: dict[str, Any] = collections.defaultdict(hashlib.sha256)
        self._queue += parts
        while self._queue:
            self._label, value = self._queue.popleft()
            self._update = hashes[self._label].update
            self._visit([value])
            if not self._queue:
                self._queue_named_members()
        return {label: each.hexdigest()[:32] for label, each in hashes.items()}

    def _queue_named_members(self) -> None:
        dynamic = self._names & _DYNAMIC
        for members in self._members:
            for name in sorted(members if dynamic else members.keys() & self._names):
                self._queue.append((name, members.pop(name)))

    def _visit(self, values: tuple | list) -> None:
        if _PLAIN.issuperset(map(type, values)):
            # Version 2 is the last whose bytes don't depend on which objects are shared.
            self._update(marshal.dumps(values, 2))
            return
        self._update(b"%d:" % len(values))
        for value in values:
            if type(value) in _PLAIN:
                self._update(marshal.dumps(value, 2))
            elif type(value) is tuple:
                self._visit(value)
            elif id(value) in self.seen:
                self._update(b"#%d:" % self.seen[id(value)][0])
            else:
                self.seen[id(value)] = len(self.seen), value
                self._visit_new(value)

    def _visit_new(self, value: Any) -> None:
        try:
            self._visit(self._parts(value))
        except NoDigestError:
            raise
        except Exception as error:  # pickling may raise anything
            if not self._live:
                raise NoDigestError(
                    f"{self._label!r} holds an object of type {type(value).__name__}, which has "
                    f"no digest ({error}), so stale rows could not be told. Pass version=1 beside "
                    "the path, and another version whenever the rows change."
                ) from None
            self._visit([id(value)])

    def _parts(self, value: Any) -> tuple | list:
        """What a value is made of. The parts that have names are queued instead."""
        kind = type(value)
        if kind is list:
            return value
        if kind in (dict, MappingProxyType):
            return "dict", tuple(value), tuple(value.values())
        if kind in (set, frozenset):
            return "set", *sorted(value, key=repr)
        if kind in (np.ndarray, np.memmap):
            return repr(value.dtype), value.shape, _content(value)
        if kind is View:
            self._queue += inputs_of(value)
            return ()
        if isinstance(value, type | ModuleType):
            return self._namespace_parts(value)
        if kind is FunctionType:
            return self._function_parts(value)
        if is_library(kind.__module__):
            return self._library_parts(value)
        if _is_plain_class(kind):
            self._members.append(dict(vars(value)))
            return [kind]
        return [kind, value.value] if isinstance(value, enum.Enum) else _pickled(value)

    def _namespace_parts(self, value: Any) -> tuple | list:
        is_class = isinstance(value, type)
        module = value.__module__ if is_class else value.__name__
        if is_library(module):
            return module, value.__name__
        # Python calls special methods unasked, and a library's base class may use any member.
        whole = is_class and not _is_plain_class(value)
        members = {}
        for name, member in vars(value).items():
            special = name.startswith("__")
            if (whole or special) and (type(member) is FunctionType or name[0] != "_"):
                self._queue.append((name, member))
            elif not special and name != "_abc_impl":
                members[name] = member
        self._members.append(members)
        return value.__bases__ if is_class else ()

    def _function_parts(self, function: FunctionType) -> tuple | list:
        scope, compiled, variables = function.__globals__, function.__code__, {}
        for name, cell in zip(compiled.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                variables[name] = cell.cell_contents
        defaults = function.__defaults__, function.__kwdefaults__
        module = scope.get("__name__", "__main__")
        if is_library(module):
            arguments = defaults, *variables.values()
            return _public_name(function) or (module, compiled.co_qualname, arguments)
        code = read_code(compiled)
        if "globals" in code.globals and not self._live:
            raise TypeError("globals() may read anything")
        self._names |= code.names
        self._members.append(dict(vars(function)))
        variables |= {n: scope[n] for n in code.globals if n in scope and not n.startswith("__")}
        for name, fromlist, level in code.imports:
            if level or not is_library(name):
                with contextlib.suppress(ImportError):
                    variables[f"import {name}"] = __import__(name, scope, None, fromlist, level)
        # `update` or `add` on an object of the user's own may do more than count.
        self._queue += [
            (name, value)
            for name, value in variables.items()
            if name not in code.written or not is_library(type(value).__module__)
        ]
        return code.text, *defaults

    def _library_parts(self, value: Any) -> tuple | list:
        kind = type(value)
        if public := _public_name(value):
            return public
        if hasattr(value, "__func__") or hasattr(value, "__wrapped__"):  # methods, `jax.jit`
            return [getattr(value, name, None) for name in ("__func__", "__self__", "__wrapped__")]
        if isinstance(value, property):
            return [value.fget]
        if self._live and not _OPENED.match(kind.__module__):
            return [id(value)]
        if isinstance(value, BuiltinTransform):
            return value.made_by
        if isinstance(value, Source):
            raise TypeError("a source of your own may read anything")
        if kind.__module__ == "_thread":  # a lock
            return ()
        if kind.__module__.startswith("transformers.") and hasattr(value, "get_vocab"):
            settings = [v for k, v in vars(value).items() if not _TOKENIZER_NOTES.fullmatch(k)]
            return kind, settings, value.special_tokens_map
        return _pickled(value)


def _is_plain_class(kind: type) -> bool:
    """Whether only the user's code reads its instances, which keep everything in `vars`."""
    foreign = (is_library(base.__module__) for base in kind.__mro__[:-1])
    return not (any(foreign) or hasattr(kind, "__slots__"))


def _public_name(value: Any) -> tuple | None:
    """The names under which an installed package offers this very object."""
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    offered = getattr(sys.modules.get(module), name, None) is value
    return (module, name) if offered and is_library(module) else None


def _pickled(value: Any) -> tuple | list:
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return *reduced[:3], *[tuple(items or ()) for items in reduced[3:5]]


def _content(array: np.ndarray) -> Any:
    if array.dtype.hasobject:
        return array.tolist()
    state = hashlib.sha256()
    for chunk in np.nditer(
        array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=1 << 18
    ):
        state.update(np.asarray(chunk).tobytes())
    return state.digest()
