"""Progress that suits a terminal, a notebook or a log file."""

import functools
import sys
import threading
import time
from typing import Any, Self

from jaxdata._core.errors import printable

_LOG_SECONDS = 15.0
_QUIET_SECONDS = 1.0


@functools.cache
def _tqdm() -> Any:
    from tqdm import tqdm

    # tqdm's monitor thread and process lock would outlive the work.
    bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar.set_lock(threading.RLock())
    return bar


class _Log:
    """Gives each redrawing of a bar a line of its own."""

    def write(self, text: str) -> None:
        if text := text.strip():
            print(text, file=sys.stderr, flush=True)


class Progress:
    """A tqdm bar where one can be redrawn, and otherwise a plain line every 15 seconds.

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
        in_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))
        live = in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
        count = "{n:,}/{total:,}" if total else "{n:,}"
        count = f"{count} {unit}, " if unit else ""
        self._keep, self._began, self._counted = keep, time.time(), 0
        self._bar: Any = None
        self._options: dict[str, Any] = dict(
            desc=printable(title),
            total=total,
            initial=done,
            unit=f" {unit}",
            disable=not enabled,
            leave=keep and live,
            file=sys.stderr if live else _Log(),
            position=None if live else 0,
            dynamic_ncols=live,
            miniters=0,
            mininterval=0.2 if live else _LOG_SECONDS,
            delay=(1e-6 if keep else _QUIET_SECONDS) if live else _LOG_SECONDS,
            bar_format=None if live and unit else "{desc}: " + count + "{elapsed}{postfix}",
        )
        if keep:
            self._start()

    def _start(self) -> None:
        """Make the bar. Quick work never does, which spares a first batch tqdm's import."""
        self._bar = _tqdm()(**self._options)
        self._bar.start_t = self._bar.last_print_t = self._began

    def advance(self, count: int = 1, note: str | None = None) -> None:
        """Count finished work, and change the note beside it."""
        if self._bar is None:
            self._counted += count
            if time.time() < self._began + self._options["delay"]:
                return
            count = self._counted
            self._start()
        if note is not None:
            self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._keep and error_type is None:
            self._bar.delay = 0
            self._bar.refresh()
        if self._bar is not None:
            self._bar.close()
