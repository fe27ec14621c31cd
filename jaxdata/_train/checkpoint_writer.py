"""Writing checkpoints into a folder that one run holds, on one host or several."""

import contextlib
import os
from collections.abc import Collection, Mapping
from typing import Any

import jax

from jaxdata._device.placement import Placement, from_each_host
from jaxdata._train import checkpoint_folder as folders
from jaxdata._train import snapshot


class Writer:
    """Holds a folder from `open` until `close`. On several hosts, all must make the same calls.

    Attributes:
        newest: The step of the newest checkpoint, or -1.
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int, placement: Placement) -> None:
        if placement.hosts != jax.process_count():
            raise ValueError(
                f"The mesh holds this host's devices only, so the {jax.process_count()} hosts "
                "train apart, but a checkpoint is of one model that all hosts write together. "
                "Use a mesh of every host's devices, or start separate jobs without "
                "jax.distributed, each with its own checkpoint_dir."
            )
        self.root, self._keep, self._placement = folders.root_of(directory), keep, placement
        self.newest = -1
        self._held = contextlib.ExitStack()

    def open(self) -> None:
        """Lock the folder and find its newest checkpoint. Nothing in it changes."""
        root, is_main = self.root, self._placement.is_main
        if folders.is_remote(root):
            self._held.enter_context(folders.without_tensorflow())
        if is_main:
            root.mkdir(parents=True, exist_ok=True)
        self._refuse_if_in_use(is_main and not folders.try_lock(root, self._held))
        self.newest = max(folders.complete_steps(root), default=-1)
        self._check_shared(self.newest)

    def prepare(self, protected: Collection[int] = ()) -> None:
        """Prune, and find out now, not at the first save, if the folder is writable and shared."""
        probe, is_main = self.root / "jaxdata-probe", self._placement.is_main
        if is_main:
            self._prune(protected)
            probe.write_text("")
        self._wait_for_hosts()
        self._check_shared(int(probe.name in folders.names_in(self.root)))
        if is_main:
            probe.unlink()

    def write(self, step: int, trees: snapshot.Trees, manifest: Mapping[str, Any]) -> None:
        """Write a checkpoint, then remove the oldest."""
        is_main = self._placement.is_main
        # A lock doesn't reach other machines, but their checkpoints show.
        newest = max(folders.complete_steps(self.root), default=-1) if is_main else -1
        self._refuse_if_in_use(newest > self.newest)
        folder = folders.step_folder(self.root, step)
        with folders.explaining_full_disk(folder):
            if is_main:
                folders.remove(folder)
                folder.mkdir(parents=True)
            self._wait_for_hosts()
            snapshot.write(folder / "arrays", trees)
            if is_main:
                folders.commit(folder, manifest)
                self._prune(manifest.get("protected", ()))
        self._wait_for_hosts()
        self.newest = step

    def close(self) -> None:
        """Leave the folder to other runs."""
        self._held.close()

    def _wait_for_hosts(self) -> None:
        self._placement.any_host(False)

    def _refuse_if_in_use(self, in_use: bool) -> None:
        if self._placement.any_host(in_use):
            raise ValueError(
                f"The folder {self.root} is in use by another run. "
                "Stop that run, or pass another checkpoint_dir."
            )

    def _check_shared(self, seen: int) -> None:
        if self._placement.hosts > 1 and len(set(from_each_host(seen).tolist())) > 1:
            raise ValueError(
                f"The hosts see different contents in {self.root}. "
                "checkpoint_dir must be one folder that every host shares."
            )

    def _prune(self, protected: Collection[int]) -> None:
        """Remove old checkpoints, and whatever a killed save left."""
        root = self.root
        steps = [*protected, *folders.complete_steps(root)[-self._keep :]]
        kept = {folders.step_folder(root, step).name for step in steps}
        for name in folders.names_in(root):
            if folders.STEP_FOLDER.fullmatch(name) and name not in kept:
                folders.remove(root / name)
