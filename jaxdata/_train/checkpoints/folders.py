"""A folder of checkpoints: its layout, manifests, checksums and lock.

    <dir>/jaxdata-step-00000100/arrays/          written by Orbax, each host its own shards
    <dir>/jaxdata-step-00000100/manifest.json    written last and removed first
    <dir>/jaxdata-frozen-00000020/arrays/        weights that checkpoints from that step on share

A checkpoint exists exactly when its manifest does, which is atomic on object stores too.
Folders are `etils.epath` paths, to be used under `without_tensorflow`.

The manifest is written once Orbax has opened every array again, and older checkpoints are pruned
only after that. It has a CRC32C of itself and of every file under `arrays/`, so saving and loading
each read the files one more time. The arrays are the trees `model` and `optimizer`, and under
`schedule_free` a third, `validated`, with the evaluation weights. The averaged weights are among
the optimizer's, as `jaxdata_ema.weights.<name>`.

Versions 1 and 2 don't record a run's settings. If it has a callback or a custom step, their
injected hyperparameters are taken for the run's state.
"""

import contextlib
import glob
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c
import jax

from jaxdata._core.errors import DataError
from jaxdata._device.placement import from_each_host

# Version 2 added `classes`, `best`, `files` and `checksum`, and models without a run, from `save`.
# Version 3 added `hyperparameters`, `settings`, `trees`, `kept` and `frozen`.
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
STEP_FOLDER = re.compile(r"jaxdata-step-(\d+)")
FROZEN_FOLDER = re.compile(r"jaxdata-frozen-(\d+)")

_CHUNK_BYTES = 8 << 20


def path_argument(name: str, value: Any) -> str:
    """A folder that the user has named: a URL as it is, or an absolute path."""
    if not isinstance(value, str | os.PathLike) or not value:
        raise TypeError(f"{name} must be the path of a folder, got {value!r:.80}.")
    if is_remote(value):
        return str(value)
    path = os.path.abspath(os.path.expanduser(value))
    if os.path.isfile(path):
        raise ValueError(f"{name} must be a folder, but {path} is a file.")
    return path


def root_of(directory: Any) -> Any:
    """The path of a `checkpoint_dir` argument."""
    from etils import epath

    path = path_argument("checkpoint_dir", directory)
    if is_remote(path) and not path.startswith("gs://"):
        raise ValueError(
            f"checkpoint_dir must be a local, mounted or gs:// folder, got {path.split(':')[0]}://."
        )
    if "**" in path or (is_remote(path) and glob.has_magic(path)):
        raise ValueError(
            "Orbax would read this checkpoint_dir as a glob pattern. Pass one without **, and in a "
            "bucket without [, * or ?."
        )
    return epath.Path(path)


@contextlib.contextmanager
def without_tensorflow() -> Iterator[None]:
    """Have our paths and Orbax's reach gs:// through gcsfs. `epath` prefers TensorFlow."""
    before = os.environ.pop("EPATH_USE_TF", None)
    os.environ["EPATH_USE_TF"] = "0"
    try:
        yield
    finally:
        os.environ.pop("EPATH_USE_TF", None)
        if before:
            os.environ["EPATH_USE_TF"] = before


def step_folder(root: Any, step: int) -> Any:
    """The folder of one step's checkpoint."""
    return root / f"jaxdata-step-{step:08d}"


def names_in(folder: Any) -> list[str]:
    """What a folder holds now; nothing if it is absent."""
    if is_remote(folder):
        from etils.epath import backend

        # gcsfs keeps listings, and would miss what other hosts and TensorStore have written.
        backend.fsspec_backend.fs(str(folder)).invalidate_cache()
    return [path.name for path in folder.iterdir() if path != folder] if folder.exists() else []


def step_folders(root: Any, pattern: re.Pattern = STEP_FOLDER) -> dict[int, Any]:
    """The folders of checkpoints, or of frozen weights, by their step, whether whole or not."""
    found = filter(None, map(pattern.fullmatch, names_in(root)))
    return {int(match[1]): root / match[0] for match in found}


def complete_steps(root: Any) -> list[int]:
    """The steps that have a checkpoint, in rising order."""
    return sorted(step for step, path in step_folders(root).items() if (path / MANIFEST).exists())


def newest_step(root: Any) -> int:
    """The step of the newest checkpoint, or -1."""
    return max(complete_steps(root), default=-1)


def commit(folder: Any, manifest: Mapping) -> None:
    """Make a folder of arrays a checkpoint, by adding its manifest with the checksums."""
    manifest = {**manifest, "files": checksums(folder), "version": FORMAT_VERSION}
    manifest["checksum"] = _json_checksum(manifest)
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")


def write_whole(path: Any, text: str) -> None:
    """Write a file so that a crash leaves it as it was, or whole."""
    if is_remote(path):
        path.write_text(text)
        return
    # Always the same name, so that the next run takes over the draft of a killed one.
    with open(f"{path}.partial", "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def read_manifest(folder: Any) -> dict[str, Any]:
    """A checkpoint's manifest, if it is sound and of a version that we know."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        version = int(manifest["version"])
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder, MANIFEST) from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint {folder} has format version {version}, and this jaxdata reads "
            f"up to version {FORMAT_VERSION}. Upgrade jaxdata."
        )
    checksum = manifest.pop("checksum", None)
    if checksum != (None if version == 1 else _json_checksum(manifest)):
        raise _damaged(folder, MANIFEST)
    return manifest


def verify(folder: Any, manifest: Mapping) -> None:
    """Raise unless the arrays' files are as they were written. Hosts share out the reading."""
    files, bad = list(manifest.get("files", {}).items()), -1
    for i in range(jax.process_index(), len(files), jax.process_count()):
        name, checksum = files[i]
        if not (folder / name).exists() or _file_checksum(folder / name) != checksum:
            bad = i
    bad = from_each_host(bad).max()
    if bad >= 0:
        raise _damaged(folder, files[bad][0])
    if frozen := manifest.get("frozen"):
        shared = folder.parent / frozen["folder"]
        try:
            verify(shared, frozen)
        except DataError as error:
            raise DataError(
                f"{error.path} is damaged or missing. {shared} holds the frozen weights of "
                f"{folder.name}, so copy or move the two together.",
                path=error.path,
            ) from None


def remove(folder: Any) -> None:
    """Delete a checkpoint, or what a save left of one."""
    if folder.exists():
        (folder / MANIFEST).unlink(missing_ok=True)
        folder.rmtree()


def try_lock(root: Any, held: contextlib.ExitStack) -> bool:
    """Make the folder, and lock it until `held` closes. False if another run has it.

    The lock is on the folder itself, so it leaves no file. Where there are no such locks it is
    True, and a second run is only noticed by its checkpoints.
    """
    root.mkdir(parents=True, exist_ok=True)
    if is_remote(root) or sys.platform == "win32":
        return True
    import fcntl

    descriptor = os.open(root, os.O_RDONLY)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child shares the descriptor
    return True


def is_remote(folder: Any) -> bool:
    """Whether a folder is in a bucket."""
    return "://" in str(folder)


def checksums(folder: Any, name: str = "arrays") -> dict[str, int]:
    """The checksum of each file under a name, by its path in the folder."""
    if not (folder / name).is_dir():
        return {name: _file_checksum(folder / name)}
    parts = (checksums(folder, f"{name}/{part}") for part in names_in(folder / name))
    return {file: checksum for part in parts for file, checksum in part.items()}


def _file_checksum(path: Any) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = google_crc32c.extend(checksum, chunk)
    return checksum


def _json_checksum(value: Any) -> int:
    return google_crc32c.value(json.dumps(value).encode())


def _damaged(folder: Any, name: str) -> DataError:
    return DataError(
        f"{folder / name} is damaged or missing. To use the checkpoint before it, remove {folder}.",
        path=str(folder / name),
    )
