"""The validation sets of a run."""

import functools
import math
from typing import Any

from jaxdata._core.dataset import Dataset
from jaxdata._core.stream.stream import Stream
from jaxdata._io.overlap import shared_rows
from jaxdata._train.evaluation.one_pass import BATCH_SIZE, OnePass
from jaxdata._train.evaluation.scoring import score
from jaxdata._train.job import Job
from jaxdata._train.metrics import Entry
from jaxdata._train.step import ema, optimizers
from jaxdata._train.step.objective import per_example


class Validation:
    """Scores a run's weights on each set. A first batch of each is tried when this is made.

    Attributes:
        names: The metrics, such as `val_loss`.
    """

    def __init__(self, job: Job) -> None:
        self._objects, self._scorers, sets = job.objects, {}, job.watching.validation
        self.names: set[str] = set()
        for prefix, dataset in sets.items():
            title = "validation" if list(sets) == ["val"] else repr(prefix)
            try:
                self._scorers[prefix] = scorer = _scorer(job, dataset)
                means, _ = score(scorer, scorer.model, trial=True)
            except Exception as error:
                error.add_note(f"This came from trying the {title} data, before any training.")
                raise
            self.names |= {f"{prefix}_{name}" for name in means}
            if not prefix.startswith("train"):
                _refuse_overlap(dataset, job.stream, title)
        self.programs = [scorer.program for scorer in self._scorers.values()]

    def add_scores(self, entry: Entry) -> None:
        """Put each set's means into a history entry, at the averaged weights if there are any."""
        if clash := [name for name in self.names & set(entry) if not name.startswith("val_")]:
            raise ValueError(f"Training has a metric {clash[0]!r} too. Rename that validation set.")
        averaged = ema.averaged_model(*self._objects)
        model = averaged or optimizers.at_evaluation_weights(*self._objects)
        for prefix, scorer in self._scorers.items():
            entry |= {f"{prefix}_{name}": mean for name, mean in score(scorer, model)[0].items()}


def _refuse_overlap(dataset: Dataset, stream: Any, title: str) -> None:
    # A Stream has one plan, and `Dataset.batches` one for each bucket.
    for plan in [stream._plan] if isinstance(stream, Stream) else getattr(stream, "_passes", ()):
        if shared := shared_rows(dataset._view, plan.view):
            raise ValueError(
                f"The {title} data shares {shared:,} rows with the training data, in one source, "
                "one file or a copy of one, so its score would flatter the model. Take disjoint "
                "parts with Dataset.split. To score training rows on purpose, give the set a name "
                "that starts with train: validation={'train_sample': ...}."
            )


def _scorer(job: Job, dataset: Any) -> OnePass:
    """A pass in batches that suit the training stream's: its length buckets and micro-batch."""
    stream, buckets = job.stream, None
    batch_size = getattr(stream, "batch_size", None) or BATCH_SIZE
    size = job.watching.eval_batch_size or math.ceil(batch_size / job.step.accumulate)
    if isinstance(stream, Stream) and isinstance(dataset, Dataset) and stream._plan.buckets:
        varying = {name for name, field in dataset.spec.items() if None in field.shape}
        edges = stream._plan.buckets.edges
        buckets = {name: edges[name] for name in edges if name in varying} or None
    function = functools.partial(per_example, job.step.loss)
    model, preprocess = job.objects[0], job.step.preprocess
    return OnePass(function, model, dataset, preprocess, size, job.placement.home, buckets)
