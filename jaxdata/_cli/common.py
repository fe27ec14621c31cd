"""What the commands share: their result, argument types and wording."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

# Messages from the library advise keyword arguments; these have flags of the same meaning.
_KEYWORDS = re.compile(
    r"(?<![\w/.-])(image_size|data_dir|checkpoint_dir|labels|header|delimiter|decimal|encoding)"
    r"(?:=(?:\(height, width\))?(?=[\s.,;:)]|$))"
)


class Report(NamedTuple):
    """A command's result, for scripts and for people. A `failure` makes the exit status 1."""

    data: Any
    text: str
    failure: str = ""


def one_line(message: object) -> str:
    """A message as one printable line, with flags in place of keyword arguments."""
    text = "".join(c if c.isprintable() else "?" for c in " ".join(str(message).split()))
    return _KEYWORDS.sub(lambda match: f"--{match[1].replace('_', '-')}", text)


def say(line: str) -> None:
    """Tell people what is happening, away from the result."""
    print(line, file=sys.stderr, flush=True)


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
