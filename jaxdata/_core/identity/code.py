"""What a function's code says, and which names it reads."""

import ast
import dis
import functools
import importlib.util
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_INSTALLED = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}|.*\b(site|dist)-packages\b")
# As statements, these calls add to a log or a counter without reading it.
_WRITING_METHODS = "append", "extend", "add", "update", "write"


class Code(NamedTuple):
    """A function's code, with that of the functions inside it."""

    #: The same wherever the function stands, and whatever its comments and docstrings say.
    text: Any
    #: The globals that it loads.
    globals: list[str]
    #: The arguments of `__import__` for each of its imports: name, fromlist and level.
    imports: list[tuple]
    #: The attributes that it may read.
    names: set[str]
    #: The variables and attributes that it only writes to.
    written: set[str]


@functools.cache
def is_library(module: str) -> bool:
    """Whether a module is installed, or ours, rather than the user's own."""
    package = str(module).partition(".")[0]
    if package in ("jaxdata", *sys.builtin_module_names):
        return True
    if package in sys.modules:  # a namespace package has no file, nor has a compiled submodule
        paths = [getattr(sys.modules.get(name), "__file__", None) for name in (package, module)]
    else:
        paths = [getattr(importlib.util.find_spec(package), "origin", None)]
    return package != "__main__" and any(_INSTALLED.match(str(path)) for path in paths)


@functools.lru_cache(4096)
def read_code(code: CodeType) -> Code:
    """A function's syntax tree where it has source, in a file or a notebook; else its bytecode."""
    ops = [op for each in _nested(code) for op in dis.get_instructions(each)]
    loaded = {op.argval for op in ops if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imports = [
        (op.argval, ops[i - 1].argval, ops[i - 2].argval)
        for i, op in enumerate(ops)
        if op.opname == "IMPORT_NAME"
    ]
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    text, written = _definitions(source).get(code) or (_bytecode(code), set())
    names = {op.argval for op in ops if op.opcode in dis.hasname and op.opname != "STORE_ATTR"}
    return Code(text, sorted(loaded), imports, names - written, written)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _bytecode(code: CodeType) -> tuple:
    constants = (_bytecode(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, *constants


@functools.lru_cache(64)
def _definitions(source: str) -> dict[CodeType, Any]:
    """The text of each function in a source, and what it only writes to, by its compiled code.

    So a file that was edited after its import does not speak for the code that runs.
    """
    try:
        tree = ast.parse(source)
        # A notebook compiles each statement by itself, which can give other bytecode.
        modules = [tree, *(ast.Module([statement], []) for statement in tree.body)]
        codes = [code for module in modules for code in _nested(compile(module, "", "exec"))]
    except SyntaxError:
        return {}
    nodes: dict[tuple, Any] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
                del node.body[0]
            first = [*getattr(node, "decorator_list", ()), node][0]
            place = getattr(node, "name", "<lambda>"), first.lineno
            # Two lambdas on one line can't be told apart.
            nodes[place] = None if place in nodes else (ast.unparse(node), _only_written(node))
    return {code: nodes.get((code.co_name, code.co_firstlineno)) for code in codes}


def _only_written(function: ast.AST) -> set[str]:
    """Names such as those in `calls += 1`, `seen[key] = 1` and `self.log.append(row)`."""
    targets = set()
    read: set[str] = set()
    written: set[str] = set()
    for node in ast.walk(function):  # parents come first
        match node:
            case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in _WRITING_METHODS:
                targets.add(target)
            case ast.Subscript(target, _, context) if node in targets or type(context) is ast.Store:
                targets.add(target)
            case ast.Name(name, context) | ast.Attribute(_, name, context):
                (written if node in targets or type(context) is ast.Store else read).add(name)
    return written - read
