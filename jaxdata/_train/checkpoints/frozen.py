"""Weights that stay as they are from one checkpoint to the next, which a folder stores once.

They are told by their checksums, so it doesn't matter how they were frozen, or what changes them.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdata._device.placement import Placement, checksum, from_each_host
from jaxdata._train.checkpoints import folders, snapshot


class Frozen:
    """A run's frozen weights. On several hosts, all must make the same calls.

    Attributes:
        stored: What a manifest says of them: their `folder`, the checksums of its `files`, and
            the `names` that still have the values stored there. None if there are none.
    """

    def __init__(self, root: Any, stored: Any, placement: Placement) -> None:
        self._root, self.stored, self._placement = root, stored, placement
        self._checksums: dict[str, Any] = {}

    def watch(self, arrays: Mapping[str, Any]) -> None:
        """Note the model's values, for the next checkpoint to compare with."""
        with jax.transfer_guard("allow"):
            self._checksums = {
                name: checksum(x)
                or [checksum(s.data) for s in getattr(x, "addressable_shards", ())]
                for name, x in arrays.items()
            }

    def set_aside(self, step: int, trees: snapshot.Trees) -> snapshot.Trees:
        """The arrays that this step's checkpoint must hold. Any others are stored by now."""
        model, before = trees["model"], self._checksums
        if not before:
            return trees
        self.watch(model)
        agreed: Any = from_each_host([self._checksums[k] == before.get(k) for k in model]).all(0)
        same = set(itertools.compress(model, agreed))
        stored = self.stored
        if not stored or self._placement.any_host(not (self._root / stored["folder"]).exists()):
            stored = {"names": []}
        names = same.intersection(stored["names"])
        sizes = {name: np.size(x) for name, x in model.items()}
        # A few constants are not worth a checkpoint's depending on another folder.
        if sum(sizes[name] for name in same - names) > sum(sizes.values()) / 10 + 10_000:
            names, folder = same, self._root / f"jaxdata-frozen-{step:08d}"
            snapshot.write(folder / "arrays", _split(trees, names, True))()
            files = self._placement.is_main and folders.checksums(folder)
            stored = {"folder": folder.name, "files": files}
        if not (names or self.stored):  # everything is trained, so spare the run the checksums
            self._checksums = {}
        self.stored = stored | {"names": sorted(names)} if names else None
        return _split(trees, names, False)


def _split(trees: snapshot.Trees, names: set[str], frozen: bool) -> snapshot.Trees:
    return {
        part: {k: x for k, x in arrays.items() if snapshot.is_frozen(part, k, names) == frozen}
        for part, arrays in trees.items()
    }


def prune_frozen(root: Any, kept: list[int]) -> None:
    """Remove the folders that these checkpoints can't need. Each uses the latest by its step."""
    found = folders.step_folders(root, folders.FROZEN_FOLDER)
    needed = {max((step for step in found if step <= each), default=-1) for each in kept}
    for step in found.keys() - needed:
        folders.remove(found[step])
