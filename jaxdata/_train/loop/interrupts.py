"""Ctrl-C and SIGTERM, taken at moments when the weights are whole."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

import jax

SIGTERM_STATUS = 143

# `signal` can't see or restore a handler that was installed from C. Python's C API can.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class Interrupts:
    """Signal handlers for the length of a run. Off the main thread it does nothing."""

    def __init__(self, catch_sigterm: bool) -> None:
        #: Whether SIGTERM has come.
        self.terminated = False
        self._catch_sigterm = catch_sigterm
        self._before: dict[int, Any] = {}
        #: The address of the SIGTERM handler of `jax.distributed`, while ours stands in for it.
        self._jax_handler: int | None = None
        self._holding = False
        self._held: tuple[int, Any] | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            if callable(signal.getsignal(signal.SIGINT)):
                self._before[signal.SIGINT] = signal.signal(signal.SIGINT, self._on_sigint)
            if self._catch_sigterm:
                native = _get_handler(signal.SIGTERM)
                self._before[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_sigterm)
                known = None, signal.SIG_IGN, _get_handler(signal.SIGTERM)
                if jax.distributed.is_initialized() and native not in known:
                    self._jax_handler = native
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._jax_handler is not None:
            _set_handler(signal.SIGTERM, self._jax_handler)
            signal.siginterrupt(signal.SIGTERM, False)  # as C's `signal` had it

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Put off Ctrl-C until the block ends. A second one goes through at once."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            held, self._held = self._held, None
            if held:
                self._before[signal.SIGINT](*held)

    def _on_sigint(self, number: int, frame: Any) -> None:
        if self._holding and not self._held:
            self._held = number, frame
        else:
            self._held = None
            self._before[signal.SIGINT](number, frame)

    def _on_sigterm(self, *_: object) -> None:
        self.terminated = True
        if self._jax_handler is not None:
            ctypes.CFUNCTYPE(None, ctypes.c_int)(self._jax_handler)(signal.SIGTERM)
