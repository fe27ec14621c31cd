"""Checkpoints: Orbax holds the arrays, and a manifest says what run they belong to."""

import contextlib
import os
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxdata._core import internal
from jaxdata._core.errors import listing
from jaxdata._core.stream.stream import Stream
from jaxdata._device.placement import Placement, from_each_host
from jaxdata._train import checkpoint_folder as folders
from jaxdata._train import classes, optimizers, snapshot


def restore(model: nnx.Module, checkpoint_dir: str | os.PathLike[str]) -> None:
    """Load the newest checkpoint's weights and batch statistics into `model`, in place.

    The model may be sharded otherwise than it was in training. It keeps its own random state,
    so a model built without dropout takes the weights of one trained with it. `evaluate` then
    knows the class names that it was trained with.

    Raises:
        FileNotFoundError: The folder holds no checkpoint.
        ValueError: The checkpoint is of another model. The message names the difference.
        DataError: The checkpoint is damaged.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"restore takes an nnx.Module and then a folder, got {model!r:.80}.")
    with folders.without_tensorflow():
        folder = _newest(folders.root_of(checkpoint_dir))
        manifest = folders.read_manifest(folder)
        state = snapshot.Snapshot(model)
        saved = {k: v for k, v in manifest["model"].items() if k not in manifest["random"]}
        wanted = {k: v for k, v in state.describe().items() if k not in state.random}
        if difference := _difference(saved, wanted):
            raise ValueError(
                f"The checkpoint {folder} is of another model: {difference}. "
                "Build the model as it was in training."
            )
        folders.verify(folder, manifest)
        arrays = {name: state.arrays[name] for name in wanted}
        state.update(snapshot.read(folder / "arrays", {"model": arrays})["model"])
    classes.remember(model, manifest.get("classes", {}))


def _newest(root: Any) -> Any:
    if steps := folders.complete_steps(root):
        return folders.step_folder(root, steps[-1])
    if folders.STEP_FOLDER.fullmatch(root.name) and (root / folders.MANIFEST).exists():
        return root
    raise FileNotFoundError(
        f"There is no checkpoint in {root}. Pass the folder that fit had as checkpoint_dir."
    )


class Checkpoints:
    """The checkpoints of one run, which holds the folder from `resume` until `close`.

    On several hosts, all must make the same calls.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep: int,
        objects: tuple[nnx.Module, nnx.Optimizer],
        stream: Stream,
        seed: int,
        placement: Placement,
    ) -> None:
        if placement.hosts != jax.process_count():
            raise ValueError(
                f"The mesh holds this host's devices only, so the {jax.process_count()} hosts "
                "train apart, but a checkpoint is of one model that all hosts write together. "
                "Use a mesh of every host's devices, or start separate jobs without "
                "jax.distributed, each with its own checkpoint_dir."
            )
        self._root, self._keep = folders.root_of(directory), keep
        self._model, self._optimizer = objects
        self._stream, self._seed, self._placement = stream, seed, placement
        self._saved = -1
        self._held = contextlib.ExitStack()

    @folders.without_tensorflow()
    def resume(self) -> dict[str, Any] | None:
        """Load the newest checkpoint in place and return its `progress`; `None` if there is none.

        Raises:
            ValueError: The folder is in use, or of another run. Nothing in it has changed.
        """
        root, is_main = self._root, self._placement.is_main
        if is_main:
            root.mkdir(parents=True, exist_ok=True)
        self._refuse_if_in_use(is_main and not folders.try_lock(root, self._held))
        steps = folders.complete_steps(root)
        self._check_shared(steps[-1] if steps else -1)
        progress = self._load(steps[-1]) if steps else None
        # Find out now, not at the first save, whether the folder can be written and is shared.
        probe = root / "jaxdata-probe"
        if is_main:
            self._prune()
            probe.write_text("")
        self._wait_for_hosts()
        self._check_shared(int(probe.name in folders.names_in(root)))
        if is_main:
            probe.unlink()
        return progress

    @folders.without_tensorflow()
    def save(self, step: int, progress: dict[str, Any]) -> None:
        """Write this step's checkpoint, if it has none, then remove the oldest."""
        if step == self._saved:
            return
        is_main, states = self._placement.is_main, self._snapshots()
        manifest = {
            "step": step,
            "seed": self._seed,
            "stream": {**self._stream.get_state(), "step": step},
            "classes": classes.names_of(self._stream),
            **{part: state.describe() for part, state in states.items()},
            "optimizer_parts": _parts(self._optimizer),
            "random": sorted(states["model"].random),
            "progress": progress,
        }
        # A lock doesn't reach other machines, but their checkpoints show.
        newest = max(folders.complete_steps(self._root), default=-1) if is_main else -1
        self._refuse_if_in_use(newest > self._saved)
        folder = folders.step_folder(self._root, step)
        with folders.explaining_full_disk(folder):
            if is_main:
                folders.remove(folder)
                folder.mkdir(parents=True)
            self._wait_for_hosts()
            snapshot.write(folder / "arrays", {k: state.arrays for k, state in states.items()})
            if is_main:
                folders.commit(folder, manifest)
                self._prune()
        self._wait_for_hosts()
        self._saved = step

    def close(self) -> None:
        """Leave the folder to other runs."""
        self._held.close()

    def _snapshots(self) -> dict[str, snapshot.Snapshot]:
        objects = {"model": self._model, "optimizer": self._optimizer}
        return {part: snapshot.Snapshot(owner) for part, owner in objects.items()}

    def _load(self, step: int) -> dict[str, Any]:
        folder, states = folders.step_folder(self._root, step), self._snapshots()
        manifest = folders.read_manifest(folder)
        if problem := _mismatch(manifest, states, self._optimizer, self._stream, self._seed):
            raise ValueError(
                f"The checkpoint {folder} is of another {problem} "
                "To start a new run, pass another checkpoint_dir."
            )
        folders.verify(folder, manifest)
        given = optimizers.hyperparameters(self._optimizer)
        trees = {part: state.arrays for part, state in states.items()}
        for part, arrays in snapshot.read(folder / "arrays", trees, self._placement).items():
            states[part].update(arrays)
        restored = optimizers.hyperparameters(self._optimizer)
        overridden = [
            f"{name} is {now!s}, not {was!s}"
            for (name, was), (_, now) in zip(given, restored, strict=True)
            if not np.array_equal(was, now, equal_nan=True)
        ]
        if overridden and self._placement.is_main:
            warnings.warn(
                "The checkpoint's hyperparameters override the optimizer's: "
                f"{'; '.join(overridden)}. They are part of its state. To change one, give it to "
                "Optax without inject_hyperparams from the start, or set it in a callback.",
                stacklevel=5,
            )
        self._saved = step
        return manifest["progress"]

    def _wait_for_hosts(self) -> None:
        self._placement.any_host(False)

    def _refuse_if_in_use(self, in_use: bool) -> None:
        if self._placement.any_host(in_use):
            raise ValueError(
                f"The folder {self._root} is in use by another run. "
                "Stop that run, or pass another checkpoint_dir."
            )

    def _check_shared(self, seen: int) -> None:
        if self._placement.hosts > 1 and len(set(from_each_host(seen).tolist())) > 1:
            raise ValueError(
                f"The hosts see different contents in {self._root}. "
                "checkpoint_dir must be one folder that every host shares."
            )

    def _prune(self) -> None:
        """Remove old checkpoints, and whatever a killed save left."""
        root = self._root
        newest = folders.complete_steps(root)[-self._keep :]
        kept = {folders.step_folder(root, step).name for step in newest}
        for name in folders.names_in(root):
            if folders.STEP_FOLDER.fullmatch(name) and name not in kept:
                folders.remove(root / name)


def _mismatch(
    manifest: Mapping[str, Any],
    states: Mapping[str, snapshot.Snapshot],
    optimizer: nnx.Optimizer,
    stream: Stream,
    seed: int,
) -> str | None:
    if difference := _difference(manifest["model"], states["model"].describe()):
        return f"model: {difference}."
    was, now = manifest["optimizer_parts"], _parts(optimizer)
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


def _parts(optimizer: nnx.Optimizer) -> list[str]:
    """The kinds of Optax state. Adam and AdamW hold the same arrays, and differ only here."""
    return [type(state).__name__ for state in optimizers.states(optimizer.opt_state)]
