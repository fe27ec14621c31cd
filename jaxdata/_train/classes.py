"""The class names that a model was trained with, and other data's ids aligned with them."""

import collections
import itertools
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdata._core.errors import listing
from jaxdata._core.fields import Field, is_dense
from jaxdata._core.stream.batches import Batches
from jaxdata._core.stream.phases.phase import Phase
from jaxdata._core.stream.plan import read_batch
from jaxdata._core.view import View
from jaxdata._device.dtypes import device_fields
from jaxdata._train.step import flat
from jaxdata._train.step.compile import used_inputs

#: Class names by id, for each field that has them.
Names = dict[str, tuple[str, ...]]

# Static attributes. `nnx.Dict` and the Linen bridge take those without this prefix for contents.
_NAMES, _IS_HEAD = "_pytree__jaxdata_classes", "_pytree__jaxdata_head"


def class_names(model: nnx.Module) -> Names:
    """The class names that the model's outputs stand for, by id, for each field that had names.

    `fit` and `restore` note them in a static attribute, so clones and pickles keep them. A model
    has none before that, or once its head, the layer with an output for each class, is replaced.
    A module around trained ones, such as an ensemble, has theirs unless it adds layers of its own.

    `fit`, `evaluate` and `predict` give each class of their data the id that it has here, before
    `preprocess`, and reorder multi-hot columns likewise. A row of a class that the model lacks
    raises, if the result depends on that field. `fit` takes new classes as long as no old one would
    change its id. Ids are taken as they are when either side has no names, or only "0", "1", ...
    against words. A model trained on a generator or by your own loop has no names.

    `nnx.state` holds only arrays. To map over a trained model and a fresh one together, map over
    their states.

    Example:
        >>> import optax, pandas
        >>> from flax import nnx
        >>> pets = pandas.Series(["dog", "cat"], dtype="category")
        >>> rows = jd.from_arrays({"X": np.eye(2, dtype="float32"), "y": pets})
        >>> model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> result = jd.fit(model, optax.sgd(0.5), rows.stream(2), steps=1)
        >>> jd.class_names(nnx.clone(model))
        {'y': ('cat', 'dog')}
    """
    if not hasattr(model, _NAMES):
        parts = [part for _, part in nnx.iter_children(model) if isinstance(part, nnx.Module)]
        found = (class_names(part) for part in parts if nnx.state(part, nnx.Param))
        names = next(found, {})
        return names if names and all(each == names for each in found) else {}
    pairs, heads = getattr(model, _NAMES)
    names = dict(pairs)
    return names if sum(hasattr(head, _IS_HEAD) for head in _heads(model, names)) >= heads else {}


def remember(model: nnx.Module, names: Names) -> None:
    """Note the names that the model's weights stand for, and mark the layers that learn them."""
    if names or class_names(model):
        heads = _heads(model, names)
        for head in heads:
            setattr(head, _IS_HEAD, True)
        setattr(model, _NAMES, (tuple((k, tuple(names[k])) for k in sorted(names)), len(heads)))


def _heads(model: nnx.Module, names: Names) -> list[nnx.Module]:
    """The layers with an output for each class, or a single one for two classes."""
    widths = {(1,), *((len(each),) for each in names.values())}
    return [
        module
        for _, module in nnx.iter_modules(model)
        if any(
            isinstance(value, nnx.Param) and getattr(value, "shape", ())[-1:] in widths
            for value in vars(module).values()
        )
    ]


def adopt(objects: tuple, batches: Any, step: Any) -> Any:
    """Settle a model's names for training on these batches, and give the step that aligns them.

    They are a phase of a stream, or an iterable.
    Classes that the model has learnt keep their ids. New ones bring their own, unless that would
    move a learnt one. A plain iterable has no names, and leaves the model's as they are.
    """
    if isinstance(batches, Phase):
        plan = batches.plan
        view = plan.buckets.views[0] if plan.buckets else plan.view
    elif isinstance(batches, Batches):
        view = batches._passes[0].view
    else:
        return step
    trained = class_names(objects[0])
    align = Alignment(trained, view, may_add=True)
    if align.unknown:
        is_phase = isinstance(batches, Phase)
        first = read_batch(plan, batches.start, batches.slots) if is_phase else next(iter(batches))
        structure, leaves = flat.split(objects)
        align.check(view, partial(step, structure), leaves, device_fields(first), jax.random.key(0))
    remember(objects[0], align.names or {k: trained[k] for k in trained.keys() - view.spec})
    return step._replace(align=align)


class Alignment:
    """Gives a view's classes the ids that they had in training.

    With `may_add`, a field that has new classes and moves no old one keeps its own ids.

    Attributes:
        names: What the ids of each of the view's class fields stand for, once aligned.
        ids: For each field that is renumbered, the new id of each class, or -1.
        unknown: The fields that name classes without such an id, until `check` has passed them.
    """

    def __init__(self, trained: Names, view: View, may_add: bool = False) -> None:
        self.spec, self.ids, self.unknown = view.spec, {}, set()
        self._own: dict = {
            k: f.names or view.source.cast_labels.get(k)
            for k, f in view.spec.items()
            if is_dense(f)
        }
        self.names = {k: names for k, names in self._own.items() if names}
        if len(self.names) == len(trained) == 1:  # the one class field may have been renamed
            ((name, ours),), (theirs,) = self.names.items(), trained.values()
            if set(ours) & set(theirs):
                trained = {name: theirs}
        for name, ours in self.names.items():
            theirs = trained.get(name, ours)
            if not _differ(ours, theirs):
                continue
            ids = _ids(ours, theirs)
            if -1 in ids:
                if may_add and all(was in (i, -1) for i, was in enumerate(ids)):
                    continue
                self.unknown.add(name)
            self.names[name], self.ids[name] = theirs, ids

    def check(self, view: View, function: Callable, leaves: list, batch: dict, *rest: Any) -> None:
        """Refuse a row of a class that training lacked, in a field that the function reads."""
        used = used_inputs(jax.make_jaxpr(function)(leaves, batch, *rest))[len(leaves) :]
        for name in sorted(self.unknown.intersection(itertools.compress(sorted(batch), used))):
            field, ids = view.spec[name], self.ids[name]
            for chunk in view.select([name]).chunks():
                values = chunk[name]
                present = np.nonzero(values > 0)[-1] if _has_a_column_per_class(field) else values
                lacking = (ids < 0) & np.isin(range(len(ids)), present)
                if found := list(itertools.compress(self._own[name], lacking)):
                    raise ValueError(
                        f"{name!r} holds the classes {listing(found)}, which have no id of their "
                        f"own among those the model learnt: {listing(self.names[name])}. Rename "
                        "them, leave their rows out, or train a new head. To take ids whatever "
                        f"their names, pass dataset.map(dict, spec={{{name!r}: "
                        f"jaxdata.Field({field.shape}, {field.dtype.name!r})}})."
                    )
        self.unknown.clear()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The batch with training's ids, on the device. Values of no class, such as -1, stay."""
        batch = dict(batch)
        for name, ids in self.ids.items():
            field, values = self.spec[name], batch.get(name, 0)
            if jnp.ndim(values) != len(field.shape) + 1:
                raise ValueError(
                    f"The classes of {name!r} have other ids than the model learnt, and the "
                    "stream's transform renames or reshapes that field. Do that in preprocess=."
                )
            if _has_a_column_per_class(field):
                zeros = jnp.zeros((*values.shape[:-1], len(self.names[name])), values.dtype)
                batch[name] = zeros.at[..., ids[ids >= 0]].set(values[..., ids >= 0])
            else:
                index = values.astype(int)
                is_class = (index == values) & (index >= 0) & (index < len(ids))
                batch[name] = jnp.where(is_class, jnp.take(ids, index), values)
        return batch


def has_named_labels(names: Names, fields: Container[str]) -> bool:
    """Whether the labels have class names, so that -1 is no class.

    Where no field has a label's usual name, preprocessing may make the labels from any.
    """
    for label in ("y", "label"):
        if label in fields:
            return label in names
    return bool(names)


def _has_a_column_per_class(field: Field) -> bool:
    holds_ids = field.kind in ("label", "mask") and field.dtype.kind in "iu"
    return field.shape[-1:] == (field.num_classes,) and not holds_ids


def _differ(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
    # TFDS calls classes that have no names "0", "1" and so on, which says nothing about real ones.
    numbered = any(names == (*map(str, range(len(names))),) for names in (ours, theirs))
    worded = any(not any(map(str.isdigit, names)) for names in (ours, theirs))
    return ours != theirs and not (numbered and worded)


def _ids(ours: tuple[str, ...], theirs: tuple[str, ...]) -> np.ndarray:
    """Their id for each of our classes, or -1. A name that they use twice must keep its place."""
    counts = collections.Counter(theirs)
    unique = {name: i for i, name in enumerate(theirs) if counts[name] == 1}
    return np.array(
        [i if name in theirs[i : i + 1] else unique.get(name, -1) for i, name in enumerate(ours)]
    )
