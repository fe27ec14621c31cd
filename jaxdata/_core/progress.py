"""Progress that suits a terminal, a notebook or a log file."""

import sys
import time
from typing import Any, Self

_LOG_SECONDS = 15.0
_QUIET_SECONDS = 1.0


def _is_live() -> bool:
    """Whether a line written to stderr can be redrawn."""
    in_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))
    return in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


class Progress:
    """A bar where one can be redrawn, and otherwise a plain line every 15 seconds.

    Quick work shows nothing, unless `keep` asks for the last state to stay.
    """

    def __init__(
        self,
        title: str,
        total: int | None = None,
        unit: str = "rows",
        *,
        done: int = 0,
        enabled: bool = True,
        keep: bool = False,
    ) -> None:
        self._title, self._total, self._unit, self._done = title, total, unit, done
        self._enabled, self._keep, self._live = enabled, keep, _is_live()
        self._note = ""
        self._bar: Any = None
        self._began = time.monotonic()
        wait = (0 if keep else _QUIET_SECONDS) if self._live else _LOG_SECONDS
        self._due = self._began + wait

    def advance(self, count: int = 1, note: str | None = None) -> None:
        """Count finished work, and change the note beside it."""
        self._done += count
        self._note = self._note if note is None else note
        if self._enabled and (now := time.monotonic()) >= self._due:
            self._due = now + (0.2 if self._live else _LOG_SECONDS)
            self._show()

    def _show(self) -> None:
        if not self._live:
            total = "" if self._total is None else f"/{self._total:,}"
            count = f"{self._done:,}{total} {self._unit}, " if self._unit else ""
            line = f"{self._title}: {count}{time.monotonic() - self._began:.0f} s  {self._note}"
            print(line.rstrip(), file=sys.stderr, flush=True)
            return
        if self._bar is None:
            from tqdm import tqdm

            # Without this, tqdm leaves a monitor thread running.
            bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
            self._bar = bar(
                desc=self._title,
                total=self._total,
                initial=self._done,
                unit=f" {self._unit}",
                leave=self._keep,
                dynamic_ncols=True,
                bar_format=None if self._unit else "{desc}{postfix}",
            )
        self._bar.n = self._done
        self._bar.set_postfix_str(self._note)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._enabled and self._keep and error_type is None:
            self._show()
        if self._bar is not None:
            self._bar.close()
