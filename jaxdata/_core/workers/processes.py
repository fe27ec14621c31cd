"""Worker processes, on joblib's loky. Each stream, pass or build has its own.

    with Workers(4) as workers:
        workers.share(view)  # travels once, with its arrays and temporary caches by reference
        futures = [workers.submit(job, view, rows) for rows in chunks]

Jobs and results that are not tiny go through shared memory. A message in loky's pipes is then
written in one piece, so that a worker which is killed can't leave half of one to wait for.

Import this module only where workers start, since joblib takes 0.1 s to import.
"""

import contextlib
import functools
import gc
import multiprocessing.resource_tracker
import os
import pickle
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
from joblib.externals import loky
from joblib.externals.loky import process_executor
from joblib.externals.loky.backend import resource_tracker

from jaxdata._core.cache.memory_map import keep_freed_pages
from jaxdata._core.cache.temporary import TemporaryFolder
from jaxdata._core.workers.messages import Message, dump, load
from jaxdata._core.workers.threads import mark_as_worker

_SHARED_MEMORY = "/dev/shm"
# A terminal or a scheduler sends these to every process of a job. The parent alone acts on them.
_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_POLL_SECONDS = 0.25
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "PYTHONUNBUFFERED": "1",  # workers end by being killed
}
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")


class Workers(Executor):
    """An executor of `count` new processes that see no accelerator.

    They end at once, whatever their jobs, at `shutdown`, when this object is dropped, or when the
    program ends. Jobs may be lambdas. A single job can't be cancelled.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        # Messages go to shared memory, and to the temporary folder when that is full.
        parents = _SHARED_MEMORY, tempfile.gettempdir()
        temporary = [TemporaryFolder(each) for each in parents if os.access(each, os.W_OK)]
        self._folders = [str(folder.path) for folder in temporary]
        self._shared: object = None
        self._sent: dict[int, Message] = {}
        self._pid = os.getpid()
        # What a worker leaves in its temporary folder goes with ours.
        environment = _ENVIRONMENT | {"TMPDIR": self._folders[-1]}
        # Otherwise `hash(word)`, and the order of a set, would differ from worker to worker.
        environment["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED") or "0"
        if jax := sys.modules.get("jax"):
            environment |= {name.upper(): str(jax.config.values[name]) for name in _JAX_SETTINGS}
        processes: list[Any] = []
        self._kill = weakref.finalize(self, _kill, processes, temporary, self._pid)
        self._pool = loky.ProcessPoolExecutor(
            count, initializer=_start_worker, initargs=(self._pid, self._folders), env=environment
        )
        with _signals_blocked():
            self._pool.submit(int)  # starts them all
            processes += self._pool._processes.values()
        # loky's exit hook, which runs before `atexit`, waits for every job. This one goes first.
        threading._register_atexit(self._kill)  # type: ignore[attr-defined]

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, which must leave the workers to its parent."""
        return self._pid != os.getpid()

    def share(self, value: Any) -> None:
        """Send `value` now, as it is. Jobs that hold this very object then only refer to it.

        It takes the place of what was shared before, whose jobs must have ended.
        """
        if value is not self._shared:
            for message in self._sent.values():
                message.discard()
            self._sent = {id(value): self._dump(value)}
            self._shared = value

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        """Run `fn(*args, **kwargs)` in a worker. Arrays in its result are the caller's alone."""
        future: Future = Future()
        future.set_running_or_notify_cancel()
        try:
            sent = self._pool.submit(_run, self._dump((fn, args, kwargs)), self._folders)
        except BrokenExecutor as error:
            raise _died(error) from None
        sent.add_done_callback(functools.partial(_receive, future))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the workers, without waiting for their jobs."""
        if not self._kill.alive:  # at exit, when modules may be gone
            return
        self._kill()
        # A generator may be closed by the garbage collector, even on loky's own thread.
        if not self.inherited and not isinstance(sys.exception(), GeneratorExit):
            self._pool.shutdown()

    def restart(self) -> None:
        """End the workers, and start new ones that have been sent nothing."""
        self.shutdown()
        Workers.__init__(self, self._count)

    def _dump(self, value: Any) -> Message:
        try:
            return dump(value, self._folders, self._sent)
        except OSError:
            raise
        except Exception as error:
            raise TypeError(
                f"processes= sends the dataset and its functions to the workers, and that failed: "
                f"{error}. Open such an object inside the function, or leave processes= out."
            ) from error


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Processes started in this block don't hear Ctrl-C while Python is still loading."""
    if os.name != "posix":
        yield
        return
    # Starting either tracker unblocks the signals.
    resource_tracker.ensure_running()
    multiprocessing.resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _kill(processes: list[Any], folders: list[TemporaryFolder], owner: int) -> None:
    """End workers without taking a lock, as a finalizer must. loky then cleans up after them."""
    if os.getpid() != owner:
        return
    for process in processes:
        if not wait([process.sentinel], 0):
            with contextlib.suppress(OSError):
                os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    for process in processes:
        wait([process.sentinel], _POLL_SECONDS)
    for folder in folders:
        folder.remove()


def _died(error: BaseException) -> BrokenExecutor:
    codes = re.search(r"exit codes of the workers are \{(.+)\}", str(error))
    advice = "To see a crash where it happens, leave processes= out."
    if not codes or "SIGKILL" in codes[1]:
        advice = f"If memory ran out, use fewer processes or smaller batches. {advice}"
    return BrokenExecutor(f"A worker process died{f' with {codes[1]}' if codes else ''}. {advice}")


def _receive(future: Future, sent: Future) -> None:
    try:
        future.set_result(load(sent.result(), last=True))
    except BaseException as error:
        future.set_exception(_died(error) if isinstance(error, BrokenExecutor) else error)


# The rest runs in the workers.


def _start_worker(parent: int, folders: list[str]) -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)  # a user's subprocess would inherit SIG_IGN
    if os.name == "posix":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    # loky would take the pages of a mapped cache for a leak, and replace the worker with a warning.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    mark_as_worker()
    keep_freed_pages(large=True)
    threading.Thread(target=_end_with_parent, args=(parent, folders), daemon=True).start()
    gc.freeze()  # loky collects often, and need not look through the modules


def _end_with_parent(parent: int, folders: list[str]) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    for folder in folders * 2:  # a job may write a file during the first try
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _run(job: Message, folders: list[str]) -> Message:
    try:
        fn, args, kwargs = load(job, last=True)
        return dump(fn(*args, **kwargs), folders)
    except Exception as error:
        # loky sends it back with its traceback, but breaks down on one that does not unpickle.
        try:
            pickle.loads(cloudpickle.dumps(error))
        except Exception:
            raise RuntimeError("".join(traceback.format_exception_only(error)).strip()) from error
        raise
