"""Ctrl-C and SIGTERM, taken at moments when the weights are whole."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator
from signal import SIGINT, SIGTERM
from typing import Any

import jax

SIGTERM_STATUS = 143

# `signal` can't see or restore a handler that was installed from C. Python's C API can.
# JAX's `reached_preemption_sync_point` would do without it, but wants a call at every step and
# would leave nothing for the user's own calls of it.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


class Interrupts:
    """Signal handlers, until `held` closes. Off the main thread it does nothing."""

    def __init__(self, catch_sigterm: bool, held: contextlib.ExitStack) -> None:
        #: Whether SIGTERM has come.
        self.terminated = False
        #: Whether SIGTERM raises `SystemExit` at once, instead of at the next pause.
        self.may_exit = False
        self._deferring = False
        self._deferred: tuple = ()
        #: The address of the SIGTERM handler of `jax.distributed`, while ours stands in for it.
        self._jax_handler = None
        if threading.current_thread() is not threading.main_thread():
            return
        self._sigint: Any = signal.getsignal(SIGINT)
        if callable(self._sigint):
            held.callback(signal.signal, SIGINT, signal.signal(SIGINT, self._on_sigint))
        if catch_sigterm:
            native = _get_handler(SIGTERM)
            before = signal.signal(SIGTERM, self._on_sigterm)
            not_of_jax = None, signal.SIG_IGN, _get_handler(SIGTERM)
            if jax.distributed.is_initialized() and native not in not_of_jax:
                self._jax_handler = native
                held.callback(signal.siginterrupt, SIGTERM, False)  # as C's `signal` had it
                held.callback(ctypes.pythonapi.PyOS_setsig, SIGTERM, ctypes.c_void_p(native))
            held.callback(signal.signal, SIGTERM, before or signal.SIG_DFL)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Put off Ctrl-C until the block ends. A second one goes through at once."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
            if self._deferred:
                self._on_sigint(*self._deferred)

    def _on_sigint(self, *arguments: Any) -> None:
        if self._deferring and not self._deferred:
            self._deferred = arguments
        else:
            self._deferred = ()
            self._sigint(*arguments)

    def _on_sigterm(self, *_: object) -> None:
        self.terminated = True
        if self._jax_handler:
            ctypes.CFUNCTYPE(None, ctypes.c_int)(self._jax_handler)(SIGTERM)
        if self.may_exit:
            self.may_exit = False
            raise SystemExit(SIGTERM_STATUS)
