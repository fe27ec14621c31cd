"""Progress that suits a terminal, a notebook or a log file."""

import functools
import sys
import threading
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
        log = dict(file=_Log(), mininterval=_LOG_SECONDS, position=0, ncols=0, delay=_LOG_SECONDS)
        self._keep = keep
        self._bar = _tqdm()(
            desc=printable(title),
            total=total,
            initial=done,
            unit=f" {unit}",
            disable=not enabled,
            leave=keep and live,
            miniters=0,
            bar_format=None if unit else "{desc}: {elapsed}{postfix}",
            **{"dynamic_ncols": True, "delay": _QUIET_SECONDS} if live else log,
        )

    def advance(self, count: int = 1, note: str | None = None) -> None:
        """Count finished work, and change the note beside it."""
        if note is not None:
            self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._keep and error_type is None:
            self._bar.delay = 0
            self._bar.refresh()
        self._bar.close()
