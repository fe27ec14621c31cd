"""What the caller has settled about a file, and the error for what they have not."""

import dataclasses
import re
from collections.abc import Callable, Sequence

from jaxdata._core.errors import Location, whole_number

_CHOICES = {
    "header": ("auto", True, False),
    "decimal": (None, ".", ","),
    "quoting": ("auto", True, False, '"', "'"),
}


class LineError(Exception):
    """A fault of the file that is being parsed. Its arguments are the line and the message."""


def at_line(path: str, line: int) -> Location:
    """A line of a file, from 1."""
    return Location(f"{path}, line {line}", path, int(line))


@dataclasses.dataclass(frozen=True)
class CsvOptions:
    """The arguments of `from_csv` that say how a file is written."""

    #: A function decides from the first rows.
    header: bool | str | Callable[[list[list[str]]], bool] = "auto"
    names: Sequence[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quoting: bool | str = "auto"
    skip_rows: int | None = None
    skip_after_header: int = 0
    skip_footer: int | None = None
    skip_blank_rows: bool | None = None
    #: Whether columns of plain fractions may come as float64, which is quicker than as text.
    floats: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            # By repr, as the csv module's QUOTE_ALL equals True and its QUOTE_MINIMAL False.
            if repr(value) not in map(repr, choices) and not callable(value):
                raise ValueError(f"{name} must be one of {choices}, got {value!r}.")
        if not re.fullmatch(r"[\t\x01\x1c-~]", self.delimiter or ","):
            raise ValueError(
                f"delimiter must be one ASCII character, got {self.delimiter!r}. For runs of "
                "spaces, pass delimiter=' '."
            )
        for name in ("skip_rows", "skip_after_header", "skip_footer"):
            whole_number(name, getattr(self, name) or 0, 0)
