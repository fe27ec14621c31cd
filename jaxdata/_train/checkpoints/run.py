"""Checkpoints: Orbax holds the arrays, and a manifest says what run they belong to."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxdata._core.errors import listing
from jaxdata._core.stream.stream import Stream
from jaxdata._device.placement import Placement
from jaxdata._train import classes
from jaxdata._train.checkpoints import folders, snapshot
from jaxdata._train.checkpoints.best import Best
from jaxdata._train.checkpoints.writer import Writer
from jaxdata._train.step import ema, optimizers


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
        best: Best,
    ) -> None:
        self.best = best
        self._writer = Writer(directory, keep, placement)
        self._model, self._optimizer = objects
        self._stream, self._seed, self._placement = stream, seed, placement

    def resume(self) -> dict[str, Any] | None:
        """Load the newest checkpoint in place and return its `progress`; `None` if there is none.

        Raises:
            ValueError: The folder is in use, or of another run. Nothing in it has changed.
        """
        self._writer.open()
        manifest = self._load(self._writer.newest) if self._writer.newest >= 0 else {}
        self._writer.prepare(manifest)
        return manifest.get("progress")

    def save(self, step: int, progress: dict[str, Any], is_best: bool) -> None:
        """Begin this step's checkpoint, if it has none."""
        if step == self._writer.newest:
            if is_best:  # the run was validated after it had stopped
                self._writer.amend({"best": self.best.record})
            return
        states = self._snapshots()
        manifest = {
            "step": step,
            "seed": self._seed,
            "stream": {**self._stream.get_state(), "step": step},
            "classes": classes.names_of(self._stream),
            **{part: state.describe() for part, state in states.items()},
            "optimizer_parts": _parts(self._optimizer),
            "random": sorted(states["model"].random),
            "progress": progress,
            "best": self.best.record,
        }
        self._writer.write(step, {k: state.arrays for k, state in states.items()}, manifest)

    def settle(self, wait: bool) -> None:
        """Raise if the latest save has failed; with `wait`, return only when it is whole."""
        self._writer.wait() if wait else self._writer.raise_if_failed()

    def close(self) -> None:
        """Leave the folder to other runs."""
        self._writer.close()

    def _snapshots(self) -> dict[str, snapshot.Snapshot]:
        objects = {"model": self._model, "optimizer": self._optimizer}
        return {part: snapshot.Snapshot(owner) for part, owner in objects.items()}

    def _load(self, step: int) -> dict[str, Any]:
        folder, states = folders.step_folder(self._writer.root, step), self._snapshots()
        manifest = folders.read_manifest(folder)
        if "optimizer" not in manifest:
            raise ValueError(
                f"{self._writer.root} holds a model from jaxdata.save, not a run to carry on. To "
                "train from its weights, restore them and pass another checkpoint_dir."
            )
        if problem := _mismatch(manifest, states, self._optimizer, self._stream, self._seed):
            raise ValueError(
                f"The checkpoint {folder} is of another {problem} "
                "To start a new run, pass another checkpoint_dir."
            )
        self.best.resume(manifest)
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
        return manifest


def _mismatch(
    manifest: Mapping[str, Any],
    states: Mapping[str, snapshot.Snapshot],
    optimizer: nnx.Optimizer,
    stream: Stream,
    seed: int,
) -> str | None:
    if difference := snapshot.difference(manifest["model"], states["model"].describe()):
        return f"model: {difference}."
    was, now = manifest["optimizer_parts"], _parts(optimizer)
    if was != now:
        return f"optimizer: its state was made of {listing(was)}, now of {listing(now)}."
    if (averaged := _has_average(manifest["optimizer"])) != _has_average(
        states["optimizer"].arrays
    ):
        return f"run: it was trained {'with' if averaged else 'without'} ema=."
    if difference := snapshot.difference(manifest["optimizer"], states["optimizer"].describe()):
        return f"optimizer: {difference}."
    try:
        stream._check_state(manifest["stream"])
    except ValueError as error:
        return f"stream. {error}"
    if manifest["seed"] != seed:
        return f"run: fit's seed was {manifest['seed']}, now {seed}."
    return None


def _has_average(names: Mapping[str, Any]) -> bool:
    return any(name.startswith(ema.PREFIX) for name in names)


def _parts(optimizer: nnx.Optimizer) -> list[str]:
    """The kinds of Optax state. Adam and AdamW hold the same arrays, and differ only here."""
    return [type(state).__name__ for state in optimizers.states(optimizer.opt_state)]
