"""Which stored arrays fill which of a model's, and what to say of those that don't."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxdata._device.placement import checksum
from jaxdata._train import classes
from jaxdata._train.checkpoints import snapshot

Named = tuple[str, Any]
Rename = Callable[[str, np.ndarray], Named | None]


class Match:
    """Gathers arrays for a model, which changes only in `apply`.

    Attributes:
        arrays: The model's own, but for random state.
        stored: The dtype and shape of each stored array, by its name in the file.
        loaded: Those that fit, by their names in the model.
        names: The stored class names.
    """

    def __init__(self, model: nnx.Module, part: str | None) -> None:
        self._model, self._state = model, snapshot.Snapshot(model)
        self.prefix = "" if part is None else f"{part}."
        self.arrays = self._state.weights
        self._wanted = {k: was for k, was in self._state.describe().items() if k in self.arrays}
        self.stored: dict[str, str] = {}
        self.loaded: dict[str, Any] = {}
        self.names: dict = {}

    def fitting(self, stored: Mapping[str, str], prefix: str) -> dict[str, str]:
        """The model's description of each array that one of these, under a prefix, can fill."""
        return {
            name: self._wanted[name]
            for name, was in under(prefix, stored).items()
            if _any_float(was) == _any_float(self._wanted.get(name, ""))
        }

    def take(self, tensors: Iterable[Named]) -> None:
        """Put each array that fits on its devices, before the next is read."""
        # A shared weight or layer is known by its first path, but a file may use any.
        shared = nnx.find_duplicates(self._model)
        pairs = sorted(((path, paths[0]) for paths in shared for path in paths[1:]), reverse=True)
        aliases = [[f"{self.prefix}{'.'.join(map(str, path))}." for path in pair] for pair in pairs]
        digests: dict[str, int] = {}
        for name, array in tensors:
            for alias, first in aliases:
                name = re.sub(f"^{re.escape(alias)}", first, f"{name}.")[:-1]
            digest = checksum(array)
            if digests.setdefault(name, digest) != digest:
                raise ValueError(
                    f"Two different arrays are stored for {name}. Untie the model's weights, or "
                    "pass a rename= that gives None for one."
                )
            described = {name: f"{array.dtype}{list(array.shape)}"}
            self.stored |= described
            for own in self.fitting(described, self.prefix):
                self.loaded[own] = snapshot.place(self.arrays[own], array)

    def check(self, where: Any, strict: bool) -> None:
        """Raise if nothing fits, or with `strict` unless everything does."""
        fitting = self.fitting(self.stored, self.prefix)
        difference = snapshot.difference(under(self.prefix, self.stored) | fitting, self._wanted)
        if not difference or (fitting and not strict):
            return
        first = min(self._wanted, default="")
        prefixes = [name.removesuffix(first) for name in self.stored if name.endswith(first)]
        right = [
            f"part={prefix[:-1] or None!r}"
            for prefix in prefixes
            if prefix != self.prefix and len(self.fitting(self.stored, prefix)) == len(self._wanted)
        ]
        advice = (
            f"To load one part, or the whole, pass {' or '.join(right[:3])}."
            if right
            else "Build the model as it was in training, match names and layouts with rename=, or "
            "pass strict=False to load what fits."
        )
        raise ValueError(f"The checkpoint {where} is of another model: {difference}. {advice}")

    def apply(self) -> list[str]:
        """Change the model, and give the names of the arrays that stay as they were."""
        unfilled = [name for name in self.arrays if name not in self.loaded]
        # Class names go with the head, which has an output for each.
        known = self.names or classes.class_names(self._model)
        ends = (" 1]", *(f" {len(each)}]" for each in known.values()))
        head = {k for k, was in under(self.prefix, self.stored).items() if was.endswith(ends)}
        # Random state is not loaded, and a model from `eval_shape` has none yet.
        seeded = {
            name: jax.random.split(jax.random.key(i), leaf.shape)
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            else jax.numpy.zeros_like(leaf)
            for i, (name, leaf) in enumerate(self._state.arrays.items())
            if isinstance(leaf, jax.ShapeDtypeStruct) and name not in self.arrays
        }
        self._state.update(self.loaded | seeded)
        if not unfilled or (head and head <= self.loaded.keys()):
            classes.remember(self._model, self.names)
        return unfilled


def renamed(tensors: Iterable[Named], rename: Rename | None) -> Iterator[Named]:
    """The named arrays as `rename` gives them, without those for which it gives None."""
    for name, array in tensors:
        match rename(name, array) if rename else (name, array):
            case (str(name), array):
                yield name, np.asarray(array)
            case other if other is not None:
                raise TypeError(f"rename must give (name, array) or None, got {other!r:.80}.")


def under(prefix: str, named: Mapping) -> dict[str, Any]:
    """The values whose names start with a prefix, by the rest of the name."""
    return {k.removeprefix(prefix): v for k, v in named.items() if k.startswith(prefix)}


def _any_float(description: str) -> str:
    return re.sub(r"^b?float\w+", "float", description)
