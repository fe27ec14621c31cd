"""What the caller has settled about a file, and how to tell them of what they have not."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence

from jaxdata._core.errors import DataError, Location

#: Where a row of a column was written.
Place = Callable[[int], Location]
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "<na>")


@dataclasses.dataclass(frozen=True)
class Options:
    """One file, and the arguments of `from_csv` for it. `None` leaves a choice to a guess."""

    path: str
    #: A function decides from the first rows.
    header: bool | Callable[[list[list[str]]], bool] | None = None
    names: Sequence[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quoting: bool | str | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    skip_blank_rows: bool | None = None
    #: False for a label table, whose user can't pass these and must change the file instead.
    has_arguments: bool = True

    def at(self, line: int | None) -> Location:
        """A line of the file, or all of it."""
        if line is None:
            return Location(self.path, self.path)
        return Location(f"{self.path}, line {line}", self.path, int(line))

    def _advice(self, arguments: str, edit: str) -> str:
        if not (arguments and self.has_arguments):
            return f"{edit[:1].upper()}{edit[1:]}." if edit else ""
        return f"Pass {arguments}{'; or ' if edit else ''}{edit}."

    def error(self, line: int | None, problem: str, arguments: str, edit: str) -> DataError:
        """An error that advises `arguments`, or an `edit` to the file."""
        return self.at(line).error(f"{problem}. {self._advice(arguments, edit)}")

    def warn(self, line: int | None, guess: str, arguments: str, edit: str = "") -> None:
        """Tell of a guess, if the user has a way to settle it."""
        if advice := self._advice(arguments, edit):
            warnings.warn(f"{self.at(line)}: {guess}. {advice}", stacklevel=2)
