"""Writing checkpoints into a folder that one run holds, on one host or several."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any

import jax

from jaxdata._core.errors import naming_full_disk
from jaxdata._device.placement import Placement
from jaxdata._train.checkpoints import folders, snapshot
from jaxdata._train.checkpoints.frozen import Frozen, prune_frozen

_saves: weakref.WeakSet[futures.Future] = weakref.WeakSet()
_FULL_DISK = ". Earlier checkpoints are whole. Make room, then run again; can't write"


def wait_for_saves() -> None:
    """Let this process's saves end, so that a callback which restores finds the latest."""
    futures.wait(list(_saves))


class Writer:
    """Locks a folder until `held` closes. On several hosts, all must make the same calls.

    Nothing in the folder changes before `prepare`.

    Attributes:
        newest: The step of the newest checkpoint, or -1. It may still be being written.
        manifest: That of the newest checkpoint when the folder was opened, or nothing.
        frozen: Keeps the weights that don't change out of each checkpoint, once it watches them.
    """

    def __init__(
        self, directory: Any, keep: int, placement: Placement, held: contextlib.ExitStack
    ) -> None:
        if placement.hosts != jax.process_count():
            raise ValueError(
                f"The mesh holds this host's devices only, so the {jax.process_count()} hosts "
                "train apart, but a checkpoint is of one model that all hosts write together. "
                "Use a mesh of every host's devices, or start separate jobs without "
                "jax.distributed, each with its own checkpoint_dir=."
            )
        self.root = root = folders.root_of(directory)
        self._keep, self._placement, self._is_main = keep, placement, placement.is_main
        if folders.is_remote(root):
            held.enter_context(folders.without_tensorflow())
        self._refuse_if_in_use(self._is_main and not folders.try_lock(root, held))
        self.newest = folders.newest_step(root)
        self._check_shared(self.newest)
        self.manifest = folders.read_manifest(self.folder) if self.newest >= 0 else {}
        self.frozen = Frozen(root, self.manifest.get("frozen"), placement)
        self._saving: futures.Future | None = None
        # Whatever ends the run, the thread ends its save first, and a failure of that is raised.
        held.callback(self.raise_if_failed)
        self._thread = held.enter_context(futures.ThreadPoolExecutor(1, "jaxdata-checkpoint"))

    @property
    def folder(self) -> Any:
        """The newest checkpoint's folder."""
        return folders.step_folder(self.root, self.newest)

    def prepare(self) -> None:
        """Prune, and find out now, not at the first save, if the folder is writable and shared."""
        probe = self.root / "jaxdata-probe"
        if self._is_main:
            self._prune(self.manifest)
            probe.write_text("")
        self._wait_for_hosts()
        self._check_shared(probe.name in folders.names_in(self.root))
        if self._is_main:
            probe.unlink()

    def write(self, step: int, trees: snapshot.Trees, manifest: Mapping) -> None:
        """Begin a checkpoint once the one before is whole. When it is too, the oldest goes."""
        self.wait()
        # A lock doesn't reach other machines, but their checkpoints show.
        self._refuse_if_in_use(self._is_main and folders.newest_step(self.root) > self.newest)
        self.newest = step
        with naming_full_disk(self.folder, _FULL_DISK):
            if self._is_main:
                folders.remove(self.folder)
                self.folder.mkdir(parents=True)
            self._wait_for_hosts()
            trees = self.frozen.set_aside(step, trees)
            manifest = {**manifest, "frozen": self.frozen.stored}
            wait_for_arrays = snapshot.write(self.folder / "arrays", trees)
        self._saving = self._thread.submit(self._commit, manifest, wait_for_arrays)
        _saves.add(self._saving)

    def _commit(self, manifest: Mapping, wait_for_arrays: Callable) -> None:
        with naming_full_disk(self.folder, _FULL_DISK):
            wait_for_arrays()  # those of every host
            if self._is_main:
                folders.commit(self.folder, manifest)
                self._prune(manifest)

    def raise_if_failed(self) -> None:
        """Raise the error of a save that has ended badly, without waiting for one that has not."""
        if self._saving and self._saving.done() and self._saving.exception():
            self.wait()

    def wait(self) -> None:
        """Return once the newest checkpoint is whole, or raise why it can't be."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
            self._wait_for_hosts()

    def _wait_for_hosts(self) -> None:
        self._placement.any_host(False)

    def _refuse_if_in_use(self, in_use: bool) -> None:
        if self._placement.any_host(in_use):
            raise ValueError(
                f"The folder {self.root} is in use by another run. "
                "Stop that run, or pass another checkpoint_dir=."
            )

    def _check_shared(self, seen: int) -> None:
        if self._placement.differing([seen]):
            raise ValueError(
                f"The hosts see different contents in {self.root}. "
                "checkpoint_dir must be one folder that every host shares."
            )

    def _prune(self, manifest: Mapping) -> None:
        """Remove old checkpoints but those the manifest keeps, and whatever a killed save left."""
        kept = folders.complete_steps(self.root)[-self._keep :] + manifest.get("kept", [])
        if manifest.get("best"):
            kept.append(manifest["best"]["step"])
        for step, folder in folders.step_folders(self.root).items():
            if step not in kept:
                folders.remove(folder)
        prune_frozen(self.root, kept)
