"""The child process that runs TFDS. TensorFlow is loaded nowhere else."""

import contextlib
import json
import os
import pickle
import pkgutil
import re
import shutil
import signal
import threading
import traceback
import urllib.error
from pathlib import Path
from typing import Any, NoReturn

from jaxdata._core.errors import CacheWriteError, DataError
from jaxdata._sources.tfds.child.prepare import UserError, building


def main() -> NoReturn:
    """Run the job that the parent sends."""
    # Builders may print, and may start programs that read their stdin.
    replies, parent = os.fdopen(os.dup(1), "wb"), os.fdopen(os.dup(0), "rb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(**reply: Any) -> None:
        with contextlib.suppress(BrokenPipeError):
            # The first newline ends any line that a start-up hook left open.
            replies.write(f"\n{json.dumps(reply)}\n".encode())
            replies.flush()

    title, job, payload = pickle.load(parent)
    watcher = threading.Thread(target=_end_with_parent, args=(parent,))
    watcher.start()
    try:
        arguments = _unpickle(payload)
        run = pkgutil.resolve_name(f"{__package__}.{job}:{job}")
        send(result=run(lambda text: send(progress=text), **arguments))
    except BaseException as error:
        known = _explain(title, error)
        if isinstance(known, RuntimeError):
            known.add_note(f"In TFDS's process:\n{traceback.format_exc()}")
        send(error=pickle.dumps(known).hex())
    watcher.join()
    os._exit(0)


def _end_with_parent(parent: Any) -> None:
    parent.read()
    for builder in building:
        if Path(builder.data_dir).name.startswith("incomplete."):
            shutil.rmtree(builder.data_dir, ignore_errors=True)
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)  # with any workers that the builder started
    os._exit(0)


def _unpickle(payload: bytes) -> dict[str, Any]:
    import tensorflow_datasets as tfds

    with tfds.core.registered.skip_registration():
        classes, arguments = pickle.loads(payload)
    for cls, file in classes.items():
        if issubclass(cls, tfds.core.DatasetBuilder):
            # A class sent by value has no module here, by which TFDS would find its checksums.
            cls.code_path = file and tfds.core.Path(file)
            cls.pkg_dir_path = cls.pkg_dir_path or tfds.core.Path(file or ".").parent
    return arguments


def _explain(title: str, error: BaseException) -> Exception:
    """The error that the parent should raise."""
    if isinstance(error, UserError):
        return ValueError(_one_line(error))
    if isinstance(error, DataError | CacheWriteError):
        return error
    cause: BaseException | None = error
    while cause is not None:
        kinds = {f"{c.__module__.split('.')[0]}.{c.__name__}" for c in type(cause).__mro__}
        if "tensorflow_datasets.NonMatchingChecksumError" in kinds:
            return DataError(
                f"{title} failed: a download is not the file TFDS expects. {_one_line(cause)}"
            )
        if "tensorflow_datasets.DownloadError" in kinds:
            return ConnectionError(f"{title} failed: {_one_line(cause)} Try again later.")
        offline = isinstance(cause, urllib.error.URLError | ConnectionError)
        if offline or "requests.RequestException" in kinds:
            url = getattr(getattr(cause, "request", None), "url", "its files")
            reasons = re.findall(
                r"\[Errno -?\d+\] ([\w ]+)|(timed out|too many \d+ \w+)", str(cause)
            )
            reason = "".join(reasons[-1]) if reasons else cause
            return ConnectionError(
                f"{title} failed: can't download {url} ({reason}). Check the network, or copy the "
                "prepared dataset into data_dir. The dataset 'digits' needs no network."
            )
        cause = cause.__cause__ or cause.__context__
    text = _one_line(error)
    if len(text) > 800:  # TFDS prints the whole example first, and the reason last
        text = f"{text[:200]} ... {text[-600:]}"
    return RuntimeError(f"{title} failed: {type(error).__name__}: {text}")


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
