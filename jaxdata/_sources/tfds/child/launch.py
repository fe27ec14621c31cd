"""The parent's side of the child process in which TFDS and TensorFlow run.

The job goes down the child's stdin as a pickle. JSON lines come back: progress, then a result or
a pickled error. The child ends when its stdin closes, and so never outlives this process.
"""

import contextlib
import inspect
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, Any

from jaxdata._core.progress import Progress

_REPLY_STARTS = (b'{"progress": ', b'{"result": ', b'{"error": ')
_MARK = "_JAXDATA_TFDS_CHILD"
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from jaxdata._sources.tfds.child.main import main; main()"
)
_ENVIRONMENT = {
    _MARK: "1",
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


def check_not_in_child() -> None:
    """A builder that loads an unprepared dataset could wait for its own lock."""
    if os.environ.get(_MARK):
        raise RuntimeError(
            "jaxdata.load was asked to prepare a dataset while one is being prepared. Load that "
            'dataset beforehand, and keep calls of load under `if __name__ == "__main__":`.'
        )


def run_in_child(
    title: str, job: str, builder: Any, classes: Sequence[type] = (), **arguments: Any
) -> Any:
    """Run the job "prepare" or "decode", showing its progress, and return its result.

    `builder` is the user's builder class or instance, if any, and `classes` are other classes
    that the job needs. Those of TFDS and jaxdata are not sent.
    """
    if isinstance(builder, type):
        classes = [builder, *classes]
    elif builder is not None:
        classes = [type(builder), *classes]
        # TFDS's own pickling of an instance drops its file format and its subclass's arguments.
        builder = type(builder), vars(builder), builder.info.file_format
    message = pickle.dumps((title, job, _pickled(classes, arguments | {"builder": builder})))
    path = [os.path.abspath(entry) for entry in sys.path]
    with tempfile.TemporaryFile() as noise, Progress(title, unit="", keep=True) as progress:
        progress.advance(0, "starting TFDS")
        child: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps(path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=noise,
            env={"NO_GCE_CHECK": "true", **os.environ, **_ENVIRONMENT},
            start_new_session=True,  # Ctrl-C is ours to handle
        )
        try:
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(message)
                child.stdin.flush()
            reply = _await_reply(child.stdout, progress)
        finally:
            # This closes its stdin, on which it clears up its unfinished files and ends.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=5)
            child.kill()
            child.wait()
        if "error" in reply:
            raise pickle.loads(bytes.fromhex(reply["error"]))
        if not reply:
            raise _crash(title, child.returncode, noise)
        progress.advance(0, "done")
        return reply["result"]


def _await_reply(lines: IO[bytes], progress: Progress) -> dict[str, Any]:
    for line in lines:
        # Start-up hooks may print before the child takes over its stdout.
        if line.startswith(_REPLY_STARTS) and line.rstrip().endswith(b"}"):
            reply = json.loads(line)
            if "progress" not in reply:
                return reply
            progress.advance(0, reply["progress"])
    return {}


def _crash(title: str, status: int, noise: IO[bytes]) -> Exception:
    """The error for a child that ended without a reply."""
    noise.seek(0)
    output = noise.read()[-4000:].decode(errors="replace").strip() or "it printed nothing"
    cause = "it may have run out of memory" if status == -9 else output.splitlines()[-1]
    error = RuntimeError(f"{title} failed: TFDS's process ended with status {status}; {cause}.")
    error.add_note(f"In TFDS's process:\n{output}")
    return error


def _pickled(classes: Sequence[type], arguments: dict[str, Any]) -> bytes:
    """Pickle the user's classes as they are now, since importing them anew might differ or fail."""
    import cloudpickle

    ours = ("tensorflow_datasets", "jaxdata", *sys.stdlib_module_names)
    users = [c for cls in classes for c in cls.__mro__ if c.__module__.split(".")[0] not in ours]
    names = {cls.__module__ for cls in users} - cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names if name in sys.modules]
    sources = {c: getattr(inspect.getmodule(c), "__file__", None) for c in classes if c in users}
    payload = sources, arguments
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(payload)
    try:
        # The module holds something that can't be pickled, so the child has to import it.
        return cloudpickle.dumps(payload)
    except Exception as error:
        raise TypeError(
            f"The builder can't be sent to the process that prepares it ({error}). Open files and "
            "connections inside its methods, or call its download_and_prepare() yourself first."
        ) from None
