"""Checkpoints: Orbax holds the arrays, and a manifest says what run they belong to.

    <dir>/jaxdata-step-00000100/arrays/          written by Orbax, each host its own shards
    <dir>/jaxdata-step-00000100/manifest.json    written last and removed first

A checkpoint exists exactly when its manifest does, which is atomic on object stores too.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax.experimental import multihost_utils

from jaxdata._core import internal
from jaxdata._core.errors import DataError, listing
from jaxdata._core.stream.stream import Stream
from jaxdata._device.placement import Placement, from_each_host
from jaxdata._train import snapshot

FORMAT_VERSION = 1

_MANIFEST = "manifest.json"
_FOLDER = re.compile(r"jaxdata-step-(\d+)")
_KEYS = {"step", "seed", "stream", "model", "optimizer", "optimizer_parts", "random", "progress"}


def restore(model: nnx.Module, checkpoint_dir: str | os.PathLike[str]) -> None:
    """Load the newest checkpoint's weights and batch statistics into `model`, in place.

    The model may be sharded otherwise than it was in training. It keeps its own random state,
    so a model built without dropout takes the weights of one trained with it.

    Raises:
        FileNotFoundError: The folder holds no checkpoint.
        ValueError: The checkpoint is of another model. The message names the difference.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"restore takes an nnx.Module and then a folder, got {model!r:.80}.")
    root = _root(checkpoint_dir)
    steps = _complete(root)
    if not steps and _FOLDER.fullmatch(root.name) and (root / _MANIFEST).exists():
        folder = root
    elif steps:
        folder = _folder(root, steps[-1])
    else:
        raise FileNotFoundError(
            f"There is no checkpoint in {root}. Pass the folder that fit had as checkpoint_dir."
        )
    manifest = _read_manifest(folder)
    state = snapshot.Snapshot(model)
    saved = {k: v for k, v in manifest["model"].items() if k not in manifest["random"]}
    wanted = {k: v for k, v in state.describe().items() if k not in state.random}
    if difference := _difference(saved, wanted):
        raise ValueError(
            f"The checkpoint {folder} is of another model: {difference}. "
            "Build the model as it was in training."
        )
    arrays = {name: state.arrays[name] for name in wanted}
    state.update(snapshot.read(folder / "arrays", {"model": arrays})["model"])


class Checkpoints:
    """The checkpoints of one run. On several hosts, all must make the same calls."""

    def __init__(self, directory: str | os.PathLike[str], keep: int) -> None:
        self._root = _root(directory)
        self._keep = keep
        self._saved: int | None = None

    def resume(
        self,
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        stream: Stream,
        seed: int,
        placement: Placement,
    ) -> dict[str, Any] | None:
        """Load the newest checkpoint in place and return its `progress`; `None` if there is none.

        Raises:
            ValueError: The checkpoint is of another run. Nothing in the folder has changed.
        """
        steps = _complete(self._root)
        progress = None
        if jax.process_count() > 1:
            self._check_shared(from_each_host(steps[-1] if steps else -1).tolist())
        if steps:
            folder = _folder(self._root, steps[-1])
            manifest = _read_manifest(folder)
            states = {"model": snapshot.Snapshot(model), "optimizer": snapshot.Snapshot(optimizer)}
            if problem := _mismatch(manifest, states, optimizer, stream, seed):
                raise ValueError(
                    f"The checkpoint {folder} is of another {problem} "
                    "To start a new run, pass another checkpoint_dir."
                )
            trees = {part: state.arrays for part, state in states.items()}
            for part, arrays in snapshot.read(folder / "arrays", trees, placement).items():
                states[part].update(arrays)
            self._saved, progress = steps[-1], manifest["progress"]
        self._prepare()
        return progress

    def save(
        self,
        step: int,
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        stream: Stream,
        seed: int,
        progress: dict[str, Any],
    ) -> None:
        """Write this step's checkpoint, if it has none, then remove the oldest."""
        if step == self._saved:
            return
        states = {"model": snapshot.Snapshot(model), "optimizer": snapshot.Snapshot(optimizer)}
        manifest = {
            "version": FORMAT_VERSION,
            "step": step,
            "seed": int(seed),
            "stream": {**stream.get_state(), "step": step},
            **{part: state.describe() for part, state in states.items()},
            "optimizer_parts": _parts(optimizer.opt_state),
            "random": sorted(states["model"].random),
            "progress": progress,
        }
        text = json.dumps(manifest, indent=1) + "\n"
        folder = _folder(self._root, step)
        if jax.process_index() == 0:
            _remove(folder)
            folder.mkdir(parents=True)
        _barrier("begin")
        snapshot.write(folder / "arrays", {k: state.arrays for k, state in states.items()})
        if jax.process_index() == 0:
            _commit(folder, text)
            self._prune()
        _barrier("saved")
        self._saved = step

    def _prepare(self) -> None:
        """Find out now, not at the first save, whether the folder can be written and is shared."""
        probe = self._root / "jaxdata-probe"
        if jax.process_index() == 0:
            self._root.mkdir(parents=True, exist_ok=True)
            self._prune()
            probe.write_text("")
        if jax.process_count() > 1:
            _barrier("probe")
            self._check_shared(from_each_host(int(probe.name in _names(self._root))).tolist())
        if jax.process_index() == 0:
            probe.unlink()

    def _check_shared(self, seen: list[int]) -> None:
        if len(set(seen)) > 1:
            raise ValueError(
                f"The hosts see different contents in {self._root}. "
                "checkpoint_dir must be one folder that every host shares."
            )

    def _prune(self) -> None:
        """Remove old checkpoints, and whatever a killed save left."""
        kept = {_folder(self._root, step).name for step in _complete(self._root)[-self._keep :]}
        for name in _names(self._root):
            if _FOLDER.fullmatch(name) and name not in kept:
                _remove(self._root / name)


def _mismatch(
    manifest: Mapping[str, Any],
    states: Mapping[str, snapshot.Snapshot],
    optimizer: nnx.Optimizer,
    stream: Stream,
    seed: int,
) -> str | None:
    if difference := _difference(manifest["model"], states["model"].describe()):
        return f"model: {difference}."
    was, now = manifest["optimizer_parts"], _parts(optimizer.opt_state)
    if was != now:
        return f"optimizer: its state was made of {listing(was)}, now of {listing(now)}."
    if difference := _difference(manifest["optimizer"], states["optimizer"].describe()):
        return f"optimizer: {difference}."
    try:
        internal.check_state(stream, manifest["stream"])
    except ValueError as error:
        return f"stream. {error}"
    if manifest["seed"] != seed:
        return f"run: fit's seed was {manifest['seed']}, now {seed}."
    return None


def _difference(was: Mapping[str, str], now: Mapping[str, str], limit: int = 4) -> str:
    found = [
        f"{name} was {was.get(name, 'absent')}, now {now.get(name, 'absent')}"
        for name in sorted(was.keys() | now.keys())
        if was.get(name) != now.get(name)
    ]
    return "; ".join(found[:limit]) + (f"; and {len(found) - limit} more" if found[limit:] else "")


def _parts(state: Any) -> list[str]:
    """The kinds of Optax state. Adam and AdamW hold the same arrays, and differ only here."""
    if isinstance(state, dict):
        state = [state[key] for key in sorted(state, key=str)]
    if not isinstance(state, tuple | list):
        return []
    own = [type(state).__name__] if hasattr(state, "_fields") else []
    return own + [name for item in state for name in _parts(item)]


def _root(directory: str | os.PathLike[str]) -> Any:
    from etils import epath

    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise TypeError(f"checkpoint_dir must be the path of a folder, got {directory!r:.80}.")
    path = str(directory) if "://" in str(directory) else os.fspath(directory)
    if "://" not in path:
        path = os.path.abspath(os.path.expanduser(path))
        if os.path.isfile(path):
            raise ValueError(f"checkpoint_dir must be a folder, but {path} is a file.")
    elif not path.startswith("gs://"):
        raise ValueError(f"checkpoint_dir must be a local, mounted or gs:// folder, got {path}.")
    return epath.Path(path)


def _folder(root: Any, step: int) -> Any:
    return root / f"jaxdata-step-{step:08d}"


def _names(root: Any) -> list[str]:
    return [path.name for path in root.iterdir()] if root.exists() else []


def _complete(root: Any) -> list[int]:
    found = filter(None, map(_FOLDER.fullmatch, _names(root)))
    return sorted(int(match[1]) for match in found if (root / match[0] / _MANIFEST).exists())


def _read_manifest(folder: Any) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        version = manifest["version"]
    except (ValueError, KeyError, TypeError):
        manifest, version = {}, FORMAT_VERSION
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint {folder} has format version {version}, and this jaxdata reads "
            f"version {FORMAT_VERSION}. Upgrade jaxdata."
        )
    if not manifest.keys() >= _KEYS:
        raise DataError(
            f"{folder / _MANIFEST} is damaged. Remove {folder} to use the checkpoint before it."
        )
    return manifest


def _commit(folder: Any, text: str) -> None:
    if "://" in str(folder):
        (folder / _MANIFEST).write_text(text)
        return
    partial = folder / f"{_MANIFEST}.partial"
    with open(partial, "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, folder / _MANIFEST)


def _remove(folder: Any) -> None:
    if folder.exists():
        (folder / _MANIFEST).unlink(missing_ok=True)
        folder.rmtree()


def _barrier(name: str) -> None:
    if jax.process_count() > 1:
        with jax.set_mesh(None):
            multihost_utils.sync_global_devices(f"jaxdata checkpoint {name}")
