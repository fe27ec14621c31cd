"""The validation sets of a run."""

import functools
import math
from typing import Any

from flax import nnx

from jaxdata._core.dataset import Dataset
from jaxdata._core.stream.plan import Plan
from jaxdata._core.stream.stream import Stream
from jaxdata._io.overlap import shared_rows
from jaxdata._train.evaluation.one_pass import BATCH_SIZE, OnePass
from jaxdata._train.evaluation.scoring import score
from jaxdata._train.job import Job
from jaxdata._train.metrics import Entry, as_metrics
from jaxdata._train.step import ema, modes, optimizers
from jaxdata._train.step.objective import per_example


class Validation:
    """Scores a run's weights on each set. A first batch of each is tried when this is made.

    Functions are not tried, as they may take long.

    Attributes:
        names: The metrics, such as `val_loss`. Until a function has been called, the one that
            `keep_best` expects of it.
        step: That of the entry which was scored last.
    """

    def __init__(self, job: Job) -> None:
        self._objects, self._scorers, sets = job.objects, {}, job.validation
        self._sets, self.step = sets, None
        self.names: set[str] = set()
        best = job.saving.best.get("name", "") if job.saving else ""
        for prefix, dataset in sets.items():
            if callable(dataset):
                if best.startswith(f"{prefix}_"):
                    self.names.add(best)
                continue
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

    def add_scores(self, entry: Entry, is_new: bool) -> None:
        """Put each set's means into a history entry, at the averaged weights if there are any.

        An entry that is not new may have an earlier call's scores, which are replaced.
        """
        averaged = ema.averaged_model(*self._objects)
        model = averaged or optimizers.at_evaluation_weights(*self._objects)
        scores: Entry = {}
        for prefix, each in self._sets.items():
            if callable(each):
                # A copy, so that drawing from its random streams can't change the training.
                means = each(modes.for_evaluation(nnx.clone(model)))
                means = as_metrics(means, f"The validation function {prefix!r}")
            else:
                means = score(self._scorers[prefix], model)[0]
            scores |= {f"{prefix}_{name}": mean for name, mean in means.items()}
        clash = [name for name in scores.keys() & entry if not name.startswith("val_")]
        if clash and is_new:
            raise ValueError(f"Training has a metric {clash[0]!r} too. Rename that validation set.")
        entry |= scores
        self.names, self.step = set(scores), entry["step"]


def _plans(stream: Any) -> list[Plan]:
    """A Stream has a plan for each phase, and `Dataset.batches` one for each bucket."""
    if isinstance(stream, Stream):
        return [phase.plan for phase in stream._phases]
    return getattr(stream, "_passes", [])


def _refuse_overlap(dataset: Dataset, stream: Any, title: str) -> None:
    for plan in _plans(stream):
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
    # The first phase's size, so that phases which are added later change no earlier score.
    first = stream._phases[0].plan if isinstance(stream, Stream) else stream
    batch_size = getattr(first, "batch_size", None) or BATCH_SIZE
    size = job.eval_batch_size or math.ceil(batch_size / job.step.accumulate)
    for plan in _plans(stream):
        if isinstance(dataset, Dataset) and plan.buckets:
            varying = {name for name, field in dataset.spec.items() if None in field.shape}
            edges = plan.buckets.edges
            buckets = {name: edges[name] for name in edges if name in varying} or None
    function = functools.partial(per_example, job.step.loss)
    model, preprocess = job.objects[0], job.step.preprocess
    return OnePass(function, model, dataset, preprocess, size, job.placement.home, buckets)
