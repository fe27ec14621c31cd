"""The validation sets of a run."""

import warnings
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jax.sharding import Mesh

from jaxdata._core.dataset import Dataset
from jaxdata._core.stream.stream import Stream
from jaxdata._device.placement import Placement
from jaxdata._train import classes
from jaxdata._train.evaluation.evaluate import BATCH_SIZE, Scorer
from jaxdata._train.step import ema, optimizers
from jaxdata._train.step.step import Step


def named_sets(validation: Any) -> dict[str, Any]:
    """The `validation=` argument, by the prefix of each set's metrics."""
    if validation is None:
        return {}
    # A dict of arrays is no dict of datasets, and gets the message for that.
    if not isinstance(validation, Mapping) or (
        validation and not any(isinstance(each, Dataset) for each in validation.values())
    ):
        return {"val": validation}
    if not validation or not all(isinstance(name, str) and name for name in validation):
        raise ValueError(
            'Several validation sets each need a name, as in {"val": a, "shifted": b}; got the '
            f"names {list(validation)}."
        )
    return dict(validation)


class Validation:
    """Scores a run's weights on each set. A first batch of each is tried when this is made.

    Attributes:
        names: The metrics, such as `val_loss`.
    """

    def __init__(
        self,
        sets: Mapping[str, Dataset],
        objects: tuple[nnx.Module, nnx.Optimizer],
        stream: Any,
        step: Step,
        mesh: Mesh | None,
        placement: Placement,
    ) -> None:
        self._objects, self._scorers = objects, {}
        self.names: list[str] = []
        model, trained_on = objects[0], classes.names_of(stream)
        for prefix, dataset in sets.items():
            title = "validation" if list(sets) == ["val"] else repr(prefix)
            try:
                size, buckets = _batching(stream, dataset, step.accumulate)
                self._scorers[prefix] = scorer = Scorer(
                    model, dataset, trained_on, step.preprocess, step.loss, size, mesh, buckets
                )
                self.names += [f"{prefix}_{name}" for name in scorer.check(model)]
            except Exception as error:
                error.add_note(f"This came from trying the {title} data, before any training.")
                raise
            if isinstance(stream, Stream) and placement.is_main:
                _warn_of_overlap(title, dataset, stream)
        self.programs = [scorer.program for scorer in self._scorers.values()]

    def __call__(self) -> dict[str, float]:
        """Each set's means, at the averaged weights if there are any."""
        model = ema.averaged_model(*self._objects)
        model = optimizers.at_evaluation_weights(*self._objects) if model is None else model
        return {
            f"{prefix}_{name}": mean
            for prefix, scorer in self._scorers.items()
            for name, mean in scorer.means(model)[0].items()
        }


def _batching(stream: Any, dataset: Any, accumulate: int) -> tuple[int, Any]:
    """The batch size and the length buckets to score with."""
    if not isinstance(stream, Stream):
        return BATCH_SIZE, None
    # Without gradients, a few times the training batch fits in memory.
    at_once = stream.batch_size // accumulate
    size = max(at_once, min(BATCH_SIZE, 4 * at_once))
    if not (inherited := stream._plan.buckets) or not isinstance(dataset, Dataset):
        return size, None
    varying = {name for name, field in dataset.spec.items() if None in field.shape}
    return size, {k: edges for k, edges in inherited.edges.items() if k in varying} or None


def _warn_of_overlap(title: str, dataset: Dataset, stream: Stream) -> None:
    if shared := dataset._view.shared_rows(stream._plan.view):
        warnings.warn(
            f"{shared:,} of the {len(dataset):,} {title} rows are also training rows, so "
            "validation will flatter the model. Take disjoint parts with Dataset.split.",
            stacklevel=4,
        )
