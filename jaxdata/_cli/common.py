"""What the commands share: their result, their wording, and how they load JAX."""

import gc
import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from jaxdata._core.cache.shared import COMPILED, cache_root


class Report(NamedTuple):
    """A command's result, for scripts and for people. A `failure` makes the exit status 1."""

    data: Any
    text: str
    failure: str = ""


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
        from jax import config
    finally:
        gc.freeze()
        gc.enable()
    with suppress(OSError):
        if keep_programs and not config.values["jax_compilation_cache_dir"]:
            folder = cache_root() / COMPILED
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                config.update("jax_compilation_cache_dir", str(folder))
                config.update("jax_persistent_cache_min_compile_time_secs", 0)


def counted(count: int, noun: str) -> str:
    """A number with its noun."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_bytes(count: float) -> str:
    """A size as people read it."""
    from tqdm import tqdm

    return tqdm.format_sizeof(count, "B")
