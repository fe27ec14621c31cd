"""What the commands share: their result, argument types and wording."""

import argparse
import ast
import contextlib
import gc
import math
import os
import re
import shlex
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxdata._core.cache.folder import COMPILED, cache_root

# Messages from the library advise keyword arguments; these have flags of the same meaning.
_FLAGS = (
    "image_size|data_dir|checkpoint_dir|labels|label_type|unlabelled|columns|classes|header|names"
    "|delimiter|decimal|encoding|quoting|skip_rows|skip_footer|skip_blank_rows|eos|bos"
)
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*["]"""
_VALUE = (
    rf"{_TEXT}|True|False|\d+|\[(?:{_TEXT}|[\d, ])*\]|\((?:{_TEXT}|[\d, \[\]]|height, width)*\)"
)
_KEYWORDS = re.compile(rf"(?<![\w/.-])({_FLAGS})=({_VALUE})?(?=[\s.,;:)]|$)")


class Report(NamedTuple):
    """A command's result, for scripts and for people. A `failure` makes the exit status 1."""

    data: Any
    text: str
    failure: str = ""


def one_line(message: object) -> str:
    """A message as one printable line, with flags in place of keyword arguments."""
    text = "".join(c if c.isprintable() else "?" for c in " ".join(str(message).split()))
    return _KEYWORDS.sub(_as_flag, text)


def _as_flag(advice: re.Match[str]) -> str:
    """`name=value` as it is typed in a shell."""
    flag = f"--{advice[1].replace('_', '-')}"
    try:
        value = ast.literal_eval(advice[2] or "")
    except (SyntaxError, ValueError):
        return flag
    if isinstance(value, bool):
        return f"{flag} {'yes' if value else 'no'}"
    if advice[1] == "image_size" and isinstance(value, tuple):
        return f"{flag} {'x'.join(map(str, value))}"
    items = value if isinstance(value, list | tuple) else [value]
    words = [word for item in items for word in (item if isinstance(item, list) else [item])]
    return shlex.join([flag, *(str(word).replace("\t", r"\t") for word in words)])


def say(line: str) -> None:
    """Tell people what is happening, away from the result."""
    print(line, file=sys.stderr, flush=True)


def import_jax(keep_programs: bool = True) -> None:
    """Load JAX and Flax for a command, which then keeps its compiled programs in our cache."""
    if "jax" in sys.modules:  # the process, and so JAX's settings, are someone else's
        return
    gc.disable()  # collecting among these modules' objects takes a tenth of a short run
    try:
        import flax.nnx  # noqa: F401
        import jax
    finally:
        gc.freeze()
        gc.enable()
    with contextlib.suppress(OSError):
        if keep_programs and not jax.config.values["jax_compilation_cache_dir"]:
            (folder := cache_root() / COMPILED).mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def at_least(minimum: int) -> Callable[[str], int]:
    """An argument type for whole numbers."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(
                f"expected a whole number from {minimum}, got {text!r}"
            )
        return int(text)

    return parse


def positive(text: str) -> float:
    """An argument type for finite numbers above 0."""
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")


def size(text: str) -> tuple[int, int]:
    """An argument type for "224" or "240x320"."""
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[x,]([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"expected a size such as 224 or 240x320, got {text!r}")
    return int(match[1]), int(match[2] or match[1])


def counted(count: int, noun: str) -> str:
    """A number with its noun."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_bytes(count: float) -> str:
    """A size as people read it."""
    power = min(int(math.log(max(count, 1), 1024)), 4)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{count / 1024**power:.{1 if power else 0}f} {unit}"
