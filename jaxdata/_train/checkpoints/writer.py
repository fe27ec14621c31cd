"""Writing checkpoints into a folder that one run holds, on one host or several."""

import contextlib
import os
import weakref
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any

import jax

from jaxdata._core.errors import log
from jaxdata._device.placement import Placement, from_each_host
from jaxdata._train.checkpoints import folders, snapshot

_writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()


def wait_for_saves() -> None:
    """Let this process's saves end, so that a callback which restores finds the latest."""
    futures.wait([writer.saving for writer in list(_writers) if writer.saving is not None])


class Writer:
    """Holds a folder from `open` until `close`. On several hosts, all must make the same calls.

    Attributes:
        newest: The step of the newest checkpoint, or -1. It may still be being written.
        saving: The save that is under way.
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
        self.saving: futures.Future | None = None
        self._held = contextlib.ExitStack()
        self._thread = futures.ThreadPoolExecutor(1, "jaxdata-checkpoint")
        _writers.add(self)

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

    def prepare(self, manifest: Mapping[str, Any]) -> None:
        """Prune, and find out now, not at the first save, if the folder is writable and shared.

        `manifest` is the newest checkpoint's, which says which older one is the best.
        """
        probe, is_main = self.root / "jaxdata-probe", self._placement.is_main
        if is_main:
            self._prune(manifest)
            probe.write_text("")
        self._wait_for_hosts()
        self._check_shared(int(probe.name in folders.names_in(self.root)))
        if is_main:
            probe.unlink()

    def write(self, step: int, trees: snapshot.Trees, manifest: Mapping[str, Any]) -> None:
        """Begin a checkpoint once the one before is whole. When it is too, the oldest goes."""
        self.wait()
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
            written = snapshot.write(folder / "arrays", trees)
        self.saving = self._thread.submit(self._finish, written, folder, manifest)
        self.newest = step

    def _finish(self, written: Callable[[], None], folder: Any, manifest: Mapping) -> None:
        with folders.explaining_full_disk(folder):
            written()  # by every host
            if self._placement.is_main:
                folders.commit(folder, manifest)
                self._prune(manifest)

    def amend(self, changes: Mapping[str, Any]) -> None:
        """Change the newest checkpoint's manifest."""
        self.wait()
        if self._placement.is_main:
            folder = folders.step_folder(self.root, self.newest)
            folders.commit(folder, manifest := {**folders.read_manifest(folder), **changes})
            self._prune(manifest)
        self._wait_for_hosts()

    def raise_if_failed(self) -> None:
        """Raise the error of a save that has ended badly, without waiting for one that has not."""
        if self.saving is not None and self.saving.done() and self.saving.exception():
            self.wait()

    def wait(self) -> None:
        """Return once the newest checkpoint is whole, or raise why it can't be."""
        saving, self.saving = self.saving, None
        if saving is not None:
            saving.result()
            self._wait_for_hosts()

    def close(self) -> None:
        """Let a save that is under way end, and leave the folder to other runs."""
        with self._held:
            self._thread.shutdown()
        if self.saving is not None and (error := self.saving.exception()):
            log.warning("The checkpoint of step %d was not written: %s", self.newest, error)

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

    def _prune(self, manifest: Mapping[str, Any]) -> None:
        """Remove old checkpoints, and whatever a killed save left."""
        root = self.root
        steps = folders.complete_steps(root)[-self._keep :]
        steps += [manifest["best"]["step"]] if manifest.get("best") else []
        kept = {folders.step_folder(root, step).name for step in steps}
        for name in folders.names_in(root):
            if folders.STEP_FOLDER.fullmatch(name) and name not in kept:
                folders.remove(root / name)
