"""The class names that a model was trained with, and other data's ids aligned with them."""

import collections
import itertools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxdata._core.errors import advise, listing
from jaxdata._core.fields import Field, is_dense
from jaxdata._core.stream.batches import Batches
from jaxdata._core.stream.stream import Stream
from jaxdata._core.view import View

#: Class names by id, for each field that has them.
Names = Mapping[str, Sequence[str]]

# By the model's id. An attribute would make a trained model another pytree than a fresh one.
_trained_with: dict[int, Names] = {}


def names_of(batches: Any) -> Names:
    """The class names of training data. A plain iterable has none."""
    if isinstance(batches, Stream):
        plan = batches._plan
        return _names(plan.buckets.views[0] if plan.buckets else plan.view)
    return _names(batches._passes[0].view) if isinstance(batches, Batches) else {}


def remember(model: nnx.Module, names: Names) -> None:
    """Note the names that the model's weights stand for, as long as it lives."""
    if id(model) not in _trained_with:
        weakref.finalize(model, _trained_with.pop, id(model))
    _trained_with[id(model)] = names


def remembered(model: nnx.Module) -> Names:
    """What `remember` noted last, if anything."""
    return _trained_with.get(id(model), {})


def note_training(model: nnx.Module, names: Names) -> None:
    """Remember the names, with a warning if a class has another id than the weights learnt."""
    for name, before in remembered(model).items():
        now = names.get(name, ())
        ids = _ids(now, before) if _differ(now, before) else ()
        if moved := [now[i] for i, was in enumerate(ids) if was not in (i, -1)]:
            advise(
                f"The classes {listing(moved)} of {name!r} had other ids when this model was "
                f"trained, on {listing(before)}. To build on what it learnt, give the data those "
                "class names in that order."
            )
    remember(model, names)


class Alignment:
    """Gives a view's classes the ids that they had in training.

    Attributes:
        unknown: The fields that name classes without such an id, until `check` has passed them.
    """

    def __init__(self, trained: Names, view: View) -> None:
        self._view, own = view, _names(view)
        if len(own) == len(trained) == 1:  # the one class field may have been renamed
            ((name, ours),), (theirs,) = own.items(), trained.values()
            trained = {name: theirs} if set(ours) & set(theirs) else trained
        self._trained = {
            name: trained[name]
            for name, ours in own.items()
            if name in trained and _differ(ours, trained[name])
        }
        self._ids = {name: _ids(own[name], theirs) for name, theirs in self._trained.items()}
        self.unknown = {name for name, ids in self._ids.items() if -1 in ids}

    def check(self, fields_read: Collection[str]) -> None:
        """Refuse a row of a class that training did not have, in a field that matters."""
        for name in sorted(self.unknown.intersection(fields_read)):
            field, ids = self._view.spec[name], self._ids[name]
            present = np.zeros(len(ids), bool)
            for chunk in self._view.select([name]).chunks():
                if _has_a_column_per_class(field):
                    present |= (chunk[name].reshape(-1, len(ids)) > 0).any(0)
                else:
                    present |= np.isin(np.arange(len(ids)), chunk[name])
            if strangers := list(itertools.compress(field.names or (), present & (ids < 0))):
                plain = f"jaxdata.Field({field.shape}, {field.dtype.name!r})"
                raise ValueError(
                    f"{name!r} holds the classes {listing(strangers)}, which have no id of their "
                    f"own among the training data's: {listing(self._trained[name])}. Rename them "
                    "or leave their rows out. To compare ids whatever their names, pass "
                    f"dataset.map(dict, spec={{{name!r}: {plain}}})."
                )
        self.unknown.clear()

    def apply(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Put training's ids into the batch. Values that are no class, such as -1, stay."""
        for name, ids in self._ids.items():
            values, count = batch[name], len(self._trained[name])
            if _has_a_column_per_class(self._view.spec[name]):
                batch[name] = np.zeros((*values.shape[:-1], count), values.dtype)
                batch[name][..., ids[ids >= 0]] = values[..., ids >= 0]
            else:
                is_class = np.isin(values, np.arange(len(ids)))
                aligned = np.where(is_class, ids[np.where(is_class, values, 0).astype(int)], values)
                fits = values.dtype.kind != "b" and np.array(count).astype(values.dtype) == count
                batch[name] = aligned.astype(values.dtype if fits else np.int32)
        return batch


def _names(view: View) -> dict[str, Sequence[str]]:
    return {name: f.names for name, f in view.spec.items() if f.names and is_dense(f)}


def _has_a_column_per_class(field: Field) -> bool:
    holds_ids = field.kind in ("label", "mask") and field.dtype.kind in "iu"
    return field.shape[-1:] == (field.num_classes,) and not holds_ids


def _differ(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    # TFDS calls classes that have no names "0", "1" and so on, which says nothing about real ones.
    numbered = any(list(names) == [*map(str, range(len(names)))] for names in (ours, theirs))
    worded = any(not any(map(str.isdigit, names)) for names in (ours, theirs))
    return list(ours) != list(theirs) and not (numbered and worded)


def _ids(ours: Sequence[str], theirs: Sequence[str]) -> np.ndarray:
    """Their id for each of our classes, or -1. A name that they use twice must keep its place."""
    counts = collections.Counter(theirs)
    unique = {name: i for i, name in enumerate(theirs) if counts[name] == 1}
    return np.array(
        [i if name in theirs[i : i + 1] else unique.get(name, -1) for i, name in enumerate(ours)]
    )
