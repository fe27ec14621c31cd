"""The child process that runs TFDS. With `tfds_decode`, the only place TensorFlow is loaded."""

import contextlib
import functools
import json
import os
import pickle
import re
import shutil
import signal
import threading
import traceback
import types
import urllib.error
from pathlib import Path
from typing import Any, NoReturn

from jaxdata._core.errors import CacheWriteError, DataError, listing, unknown

# TFDS's own ten retries without a timeout take minutes to report that there is no network.
_RETRIES = 3
_CONNECT_SECONDS, _READ_SECONDS = 6, 120

_replies: Any = None
_sending = threading.Lock()
_building: list[Any] = []


class Refusal(Exception):
    """Carries an error whose message is ready for the user."""


def send(**reply: Any) -> None:
    """Tell the parent something."""
    with _sending, contextlib.suppress(BrokenPipeError):
        _replies.write(json.dumps(reply) + "\n")
        _replies.flush()


def main() -> NoReturn:
    """Run the job that the parent sends."""
    global _replies
    # Builders may print, and may start programs that read their stdin.
    _replies, parent = os.fdopen(os.dup(1), "w"), os.fdopen(os.dup(0), "rb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    title, job, payload = pickle.load(parent)
    watcher = threading.Thread(target=_end_with_parent, args=(parent,))
    watcher.start()
    try:
        arguments = _unpickle(payload)
        if job == "decode":
            from jaxdata._sources.tfds.child.decode import decode

            decode(**arguments)
            send(result=None)
        else:
            send(result=prepare(**arguments))
    except BaseException as error:
        known = _explain(title, error)
        details = traceback.format_exc() if isinstance(known, RuntimeError) else ""
        where = {"path": known.path, "record": known.record} if isinstance(known, DataError) else {}
        message = " ".join(str(known).split())
        send(error=type(known).__name__, message=message, traceback=details, where=where)
    watcher.join()
    os._exit(0)


def _end_with_parent(parent: Any) -> None:
    parent.read()
    for builder in _building:
        if Path(builder.data_dir).name.startswith("incomplete."):
            shutil.rmtree(builder.data_dir, ignore_errors=True)
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)  # with any workers that the builder started
    os._exit(0)


def _unpickle(payload: bytes) -> dict[str, Any]:
    import tensorflow_datasets as tfds

    with tfds.core.registered.skip_registration():
        classes, arguments = pickle.loads(payload)
    for cls, file in classes:
        if issubclass(cls, tfds.core.DatasetBuilder):
            # A class sent by value has no module here, by which TFDS would find its checksums.
            cls.code_path = file and tfds.core.Path(file)
            cls.pkg_dir_path = cls.pkg_dir_path or tfds.core.Path(
                os.path.dirname(file or "") or "."
            )
    return arguments


def _explain(title: str, error: BaseException) -> Exception:
    """The error that the parent should raise."""
    if isinstance(error, Refusal):
        return error.args[0]
    if isinstance(error, DataError):
        return DataError(error, path=error.path, record=error.record)
    if isinstance(error, CacheWriteError):
        return error
    cause: BaseException | None = error
    while cause is not None:
        kinds = {f"{c.__module__.split('.')[0]}.{c.__name__}" for c in type(cause).__mro__}
        if "tensorflow_datasets.NonMatchingChecksumError" in kinds:
            return DataError(f"{title} failed: a download is not the file TFDS expects. {cause}")
        if "tensorflow_datasets.DownloadError" in kinds:
            return ConnectionError(f"{title} failed: {cause} Try again later.")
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
    text = " ".join(str(error).split())
    if len(text) > 800:  # TFDS prints the whole example first, and the reason last
        text = f"{text[:200]} ... {text[-600:]}"
    return RuntimeError(f"{title} failed: {type(error).__name__}: {text}")


def make_builder(text: str, name: str, root: str, builder: Any) -> Any:
    """The builder for a name, for a class, or for the parts of the parent's instance."""
    import tensorflow_datasets as tfds

    if isinstance(builder, tuple):
        cls, state, file_format = builder
        instance = cls.__new__(cls)
        vars(instance).update(state)
        # The parent's data directory may be remote, while this one is local.
        instance._data_dir_root, instance._data_dir = instance._build_data_dir(root)
        if Path(instance.data_dir, "dataset_info.json").exists():
            instance.info.read_from_directory(instance.data_dir)
        instance.info.set_file_format(file_format, override=True)
        return instance
    parsed, options = tfds.core.naming.parse_builder_name_kwargs(text)
    if parsed.namespace:
        return tfds.builder(text, data_dir=root)
    if builder is None and name == "digits":
        from jaxdata._sources.tfds.digits import Digits

        builder = Digits
    cls = builder or tfds.core.registered.imported_builder_cls(name)
    configs = [config.name for config in cls.BUILDER_CONFIGS]
    try:
        return cls(data_dir=root, **options)
    except (ValueError, AssertionError) as error:
        if "config" in options and options["config"] not in configs:
            raise Refusal(
                ValueError(unknown(f"{name} config", options["config"], configs))
            ) from None
        if "cannot be loaded at version" in str(error):
            raise Refusal(ValueError(str(error))) from None
        raise


def prepare(
    text: str,
    name: str,
    root: str,
    builder: Any,
    download: bool,
    download_config: Any,
    on_disk: list[str],
    others: str,
) -> str:
    """Download and prepare a dataset, and return its folder."""
    import tensorflow_datasets as tfds

    _relay_progress()
    _fail_soon()
    try:
        builder = make_builder(text, name, root, builder)
    except tfds.core.registered.DatasetNotFoundError:
        message = f"There is no dataset {text!r}.{others or _near(name, on_disk)}"
        raise Refusal(ValueError(message)) from None
    if download:
        _building.append(builder)
        config = download_config or tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    elif not builder.is_prepared():
        raise Refusal(FileNotFoundError(f"{text} is not prepared in {root}, and download=False."))
    return os.fspath(builder.data_dir)


def _near(name: str, on_disk: list[str]) -> str:
    import difflib

    import tensorflow_datasets as tfds

    known = {"digits", *on_disk, *tfds.list_builders(with_community_datasets=False)} - {name}
    near = difflib.get_close_matches(name, sorted(known), n=5)
    hint = f" Did you mean {listing(near)}?" if near else ""
    return f"{hint} tensorflow_datasets.list_builders() gives the catalogue."


def _relay_progress() -> None:
    """Have TFDS's progress bars report to the parent."""
    import tqdm
    from tensorflow_datasets.core.utils import tqdm_utils

    class Relay(tqdm.tqdm):
        def display(self, *_: Any, **__: Any) -> bool:
            if self.n and self.unit.strip() not in ("url", "splits"):
                total = f"/{self.total:,}" if self.total else ""
                # Drop the "..." of every title, and the long path in that of shuffling.
                what = re.sub(r" \S*[/\\].*|\.\.\..*", "", self.desc)
                what = {"Dl Size": "Downloading", "Extraction completed": "Extracting"}.get(
                    what, what
                )
                send(progress=f"{what}: {self.n:,}{total} {self.unit.strip()}")
            return True

    tqdm_utils.tqdm_lib = types.SimpleNamespace(tqdm=Relay)


def _fail_soon() -> None:
    import requests
    from tensorflow_datasets.core.download import downloader

    downloader.MAX_RETRIES = _RETRIES
    session: Any = requests.Session
    timeout = (_CONNECT_SECONDS, _READ_SECONDS)
    session.request = functools.partialmethod(session.request, timeout=timeout)
