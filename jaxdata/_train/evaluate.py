"""One exact pass over a dataset: `evaluate` and `predict`."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxdata._core import internal
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import listing, log, whole_number
from jaxdata._device.placement import Placement
from jaxdata._train import flat, modes
from jaxdata._train.compile import Program
from jaxdata._train.diagnosis import device_fields, label_fault, noting_host_fields
from jaxdata._train.step import (
    Arrays,
    Loss,
    Preprocess,
    check_functions,
    per_example,
    preprocessed,
)

BATCH_SIZE = 256
_IN_FLIGHT = 2


def evaluate(
    model: nnx.Module,
    dataset: Dataset,
    *,
    preprocess: Preprocess | None = None,
    loss: Loss | None = None,
    batch_size: int = BATCH_SIZE,
    mesh: Mesh | None = None,
) -> dict[str, float]:
    """The mean loss and metrics in evaluation mode, counting each row exactly once.

    Rows with label -1 are not counted, and `_weight` is ignored. The model is not changed.

    Args:
        model: A Flax NNX module.
        dataset: The rows to score.
        preprocess: `preprocess(batch, None)`: it gets no key, so it adds no noise.
        loss: As for `fit`. It gets the same key every time.
        batch_size: Rows at a time, rounded up to a multiple of the devices.
        mesh: The devices to use; all of them by default.

    Raises:
        ValueError: A label is outside the model's classes, or no row has a label.
    """
    check_functions(preprocess=preprocess, loss=loss)
    means, rows = Scorer(dataset, preprocess, loss, batch_size, mesh).means(model)
    if rows < len(dataset) and jax.process_index() == 0:
        log.warning(
            "Scored %d of %d rows; the rest have label -1 or are masked.", rows, len(dataset)
        )
    return means


def predict(
    model: nnx.Module,
    dataset: Dataset,
    *,
    preprocess: Preprocess | None = None,
    batch_size: int = BATCH_SIZE,
    mesh: Mesh | None = None,
) -> Any:
    """`model(batch["X"])` in evaluation mode, as a NumPy array with one row per example, in order.

    A model that returns a tuple or dict gives one of such arrays. The arguments are `evaluate`'s.
    """
    check_functions(preprocess=preprocess)
    _check_dataset(dataset)
    passes = _outputs(_Forward(preprocess), model, dataset, batch_size, mesh)
    whole, done = None, 0
    with contextlib.closing(passes):
        for _, part, real in passes:
            if whole is None:
                whole = jax.tree.map(
                    lambda x: np.empty((len(dataset), *x.shape[1:]), x.dtype), part
                )
            for column, rows in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
                column[done : done + real] = rows[:real]
            done += real
    return whole


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Evaluation on one dataset."""

    dataset: Dataset
    preprocess: Preprocess | None
    loss: Loss | None
    batch_size: int
    mesh: Mesh | None

    def check(self, model: nnx.Module) -> None:
        """Raise now, from the first batch, what would be raised after an epoch of training."""
        if not self._sums(model, batches=1)[1]:
            self.means(model)

    def means(self, model: nnx.Module) -> tuple[dict[str, float], int]:
        """Each metric's mean over the rows that count, and how many those are."""
        sums, rows = self._sums(model)
        if not rows:
            raise ValueError(
                f"None of the {len(self.dataset):,} rows can be scored: every label is -1, as in "
                "test splits whose labels are withheld. Use a labelled split, or jaxdata.predict."
            )
        names = sorted(sums, key=lambda name: name != "loss")
        return {name: sums[name] / rows for name in names}, rows

    def _sums(self, model: nnx.Module, batches: int | None = None) -> tuple[dict[str, float], int]:
        _check_dataset(self.dataset)
        score = _Score(self.preprocess, self.loss)
        passes = _outputs(score, model, self.dataset, self.batch_size, self.mesh)
        sums: dict[str, float] = collections.defaultdict(float)
        rows = 0
        with contextlib.closing(passes):
            for span, (columns, mask), real in itertools.islice(passes, batches):
                counted = np.flatnonzero(mask[:real])
                was_finite = np.isfinite(sums["loss"])
                for name, column in columns.items():
                    sums[name] += float(column[counted].sum(dtype=np.float64))
                rows += len(counted)
                if was_finite and not np.isfinite(sums["loss"]):
                    self._blame_labels(model, score, span)
        return sums, rows

    def _blame_labels(self, model: nnx.Module, score: "_Score", span: range) -> None:
        model = modes.for_evaluation(nnx.clone(model))
        fault = label_fault(
            device_fields(internal.view_of(self.dataset).read(span))[0],
            lambda batch: preprocessed(self.preprocess, batch),
            lambda batch: per_example(score.loss, model, batch, jax.random.key(0)),
        )
        if fault:
            raise ValueError(f"In rows {span.start} to {span.stop - 1}: {fault}")


@dataclasses.dataclass(frozen=True)
class _Score:
    preprocess: Preprocess | None
    loss: Loss | None

    def __call__(self, model: Any, batch: Arrays) -> Any:
        batch = preprocessed(self.preprocess, batch)
        return per_example(self.loss, model, batch, jax.random.key(0))


@dataclasses.dataclass(frozen=True)
class _Forward:
    preprocess: Preprocess | None

    def __call__(self, model: Any, batch: Arrays) -> Any:
        batch = preprocessed(self.preprocess, batch)
        if "X" not in batch:
            raise ValueError(
                f"predict calls the model on 'X', but the batch has {listing(batch)}. Pass "
                "preprocess=jaxdata.preprocess.preprocess_batch, or a preprocess.rename."
            )
        return model(batch["X"])


@dataclasses.dataclass(frozen=True)
class _Pass:
    """A function of a model in evaluation mode and a batch, over flat arrays."""

    function: _Score | _Forward
    structure: flat.Structure

    def __call__(self, leaves: flat.Leaves, batch: Arrays) -> Any:
        outputs = self.function(modes.for_evaluation(self.structure.merge(leaves)), batch)
        rows = len(jax.tree.leaves(batch)[0])
        if wrong := [x.shape for x in jax.tree.leaves(outputs) if x.shape[:1] != (rows,)]:
            raise ValueError(
                f"Expected one result for each of {rows} rows, got shape {list(wrong[0])}."
            )
        return outputs


def _check_dataset(dataset: Any) -> None:
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"Expected a Dataset to pass over once, got {type(dataset).__name__}. Give the "
            "dataset itself, not its stream or batches; for arrays, use jaxdata.from_arrays."
        )
    internal.view_of(dataset).require_rows("evaluate on")


def _outputs(
    function: _Score | _Forward, model: Any, dataset: Dataset, batch_size: int, mesh: Mesh | None
) -> Generator[tuple[range, Any, int], None, None]:
    """For each batch: its rows of the dataset, the function's result, and how many are real."""
    flat.check_model(model)
    structure, leaves = flat.split(model)
    placement = Placement(mesh, leaves)
    # A small dataset is padded only to a power of two, so that few shapes are ever compiled.
    size = min(whole_number("batch_size", batch_size), 1 << (len(dataset) - 1).bit_length())
    size += -size % placement.count
    # Placed even on one device: JAX compiles apart for arrays that are not yet tied to one.
    leaves = placement.place(leaves, copy=False)
    program = Program.of(_Pass(function, structure))
    running: collections.deque[tuple[range, Any]] = collections.deque()

    def oldest() -> tuple[range, Any, int]:
        span, outputs = running.popleft()
        return span, jax.tree.map(placement.to_host, outputs), len(span)

    batches = internal.pass_of(dataset.batches(size, "pad")).read(placement.slots(size))
    with contextlib.closing(batches):
        for start, batch in zip(itertools.count(0, size), batches):
            del batch["_mask"]  # padding is cut off on the host, where no user code can lose it
            numeric, left = device_fields(batch)
            with placement.context(), noting_host_fields(left):
                outputs = program.run(leaves, placement.put_batch(numeric, size))
            running.append((range(start, min(start + size, len(dataset))), outputs))
            if len(running) > _IN_FLIGHT:
                yield oldest()
    while running:
        yield oldest()
