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
        self._keep, self._done, self._began = keep, done, time.time()
        self._delay = _QUIET_SECONDS if live else _LOG_SECONDS
        self._bar: Any = None
        self._options = dict(
            desc=printable(title),
            total=total,
            initial=done,
            unit=f" {unit}",
            disable=not enabled,
            leave=keep and live,
            miniters=0,
            delay=self._delay,
            bar_format=None if unit else "{desc}: {elapsed}{postfix}",
        )
        log = dict(file=_Log(), mininterval=_LOG_SECONDS, position=0, ncols=0)
        self._options |= dict(dynamic_ncols=True) if live else log

    def advance(self, count: int = 1, note: str | None = None) -> None:
        """Count finished work, and change the note beside it."""
        self._done += count
        if self._bar is None:
            # Quick work makes no bar, which spares a first batch tqdm's import.
            if not self._keep and time.time() < self._began + self._delay:
                return
            self._bar = _tqdm()(**self._options)
            self._bar.start_t = self._bar.last_print_t = self._began
        if note is not None:
            self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(self._done - self._bar.n)

    def __enter__(self) -> Self:
        self.advance(0)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._keep and error_type is None:
            self._bar.delay = 0
            self._bar.refresh()
        if self._bar is not None:
            self._bar.close()
