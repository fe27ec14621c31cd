"""One exact pass over a dataset: `evaluate` and `predict`."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxdata._checks import FieldError
from jaxdata._core import internal
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import listing, log, whole_number
from jaxdata._device.placement import Placement
from jaxdata._train import flat, modes
from jaxdata._train.compile import Program
from jaxdata._train.diagnosis import device_fields, label_fault, noting_host_fields
from jaxdata._train.metrics import Sums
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
    means, rows = Scorer(model, dataset, preprocess, loss, batch_size, mesh).means()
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
    passes = _Pass(_forward, model, dataset, preprocess, batch_size, mesh).outputs()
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


def _forward(model: Any, batch: Arrays) -> Any:
    if "X" not in batch:
        raise FieldError(
            f"predict calls the model on 'X', but the batch has {listing(batch)}. Pass "
            "preprocess=jaxdata.preprocess.preprocess_batch, or a preprocess.rename.",
            "X",
        )
    return model(batch["X"])


def _score(loss: Loss | None, model: Any, batch: Arrays) -> Any:
    return per_example(loss, model, batch, jax.random.key(0))


class _Pass:
    """`function(model, batch)` over a dataset, in evaluation mode. Repeats share one trace."""

    def __init__(
        self,
        function: Callable[[Any, Arrays], Any],
        model: nnx.Module,
        dataset: Dataset,
        preprocess: Preprocess | None,
        batch_size: int,
        mesh: Mesh | None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"Expected a Dataset to pass over once, got {type(dataset).__name__}. Give the "
                "dataset itself, not its stream or batches; for arrays, use jaxdata.from_arrays."
            )
        internal.view_of(dataset).require_rows("evaluate on")
        flat.check_model(model)
        self._model, self._dataset = model, dataset
        self._placement = Placement(mesh, flat.split(model)[1])
        # A small dataset is padded only to a power of two, so that few shapes are ever compiled.
        size = min(whole_number("batch_size", batch_size), 1 << (len(dataset) - 1).bit_length())
        self._size = size + -size % self._placement.count

        def apply(structure: flat.Structure, leaves: flat.Leaves, batch: Arrays) -> Any:
            model = modes.for_evaluation(structure.merge(leaves))
            outputs = function(model, preprocessed(preprocess, batch))
            rows = len(jax.tree.leaves(batch)[0])
            if wrong := [x.shape for x in jax.tree.leaves(outputs) if x.shape[:1] != (rows,)]:
                raise ValueError(
                    f"Expected one result for each of {rows} rows, got shape {list(wrong[0])}."
                )
            return outputs

        self.program = Program(
            lambda structure, _: functools.partial(apply, structure), (function, preprocess), model
        )

    def outputs(self) -> Generator[tuple[range, Any, int], None, None]:
        """For each batch: its rows of the dataset, the function's result, and how many are real."""
        placement, dataset, size = self._placement, self._dataset, self._size
        structure, leaves = flat.split(self._model)
        placement.check_equal(leaves)
        leaves = placement.place(leaves)
        self.program.follow(structure, leaves)
        running: collections.deque[tuple[range, Any]] = collections.deque()

        def oldest() -> tuple[range, Any, int]:
            span, outputs = running.popleft()
            return span, jax.tree.map(placement.to_host, outputs), len(span)

        batches = internal.pass_of(dataset.batches(size, "pad")).read(placement.slots(size))
        with contextlib.closing(batches):
            for start, batch in zip(itertools.count(0, size), batches):
                del batch["_mask"]  # padding is cut off on the host, where no user code can lose it
                numeric, host_fields = device_fields(batch)
                with placement.context(), noting_host_fields(host_fields):
                    outputs = self.program(leaves, placement.put_batch(numeric, size))
                running.append((range(start, min(start + size, len(dataset))), outputs))
                if len(running) > _IN_FLIGHT:
                    yield oldest()
        while running:
            yield oldest()


class Scorer(_Pass):
    """Evaluation of one model, as it is at each call, on one dataset."""

    def __init__(
        self,
        model: nnx.Module,
        dataset: Dataset,
        preprocess: Preprocess | None,
        loss: Loss | None,
        batch_size: int,
        mesh: Mesh | None,
    ) -> None:
        self._preprocess, self._score = preprocess, functools.partial(_score, loss)
        super().__init__(self._score, model, dataset, preprocess, batch_size, mesh)

    def check(self) -> None:
        """Raise now, from the first batch, what would be raised after an epoch of training."""
        if not self._sums(batches=1)["loss"][1]:
            self.means()

    def means(self) -> tuple[dict[str, float], int]:
        """Each metric's mean over the rows that count, and how many those are."""
        sums = self._sums()
        if not (rows := int(sums["loss"][1])):
            raise ValueError(
                f"None of the {len(self._dataset):,} rows can be scored: every label is -1, as in "
                "test splits whose labels are withheld. Use a labelled split, or jaxdata.predict."
            )
        return sums.means(), rows

    def _sums(self, batches: int | None = None) -> Sums:
        sums = Sums(loss=(0.0, 0.0))
        with contextlib.closing(self.outputs()) as outputs:
            for span, (columns, mask), real in itertools.islice(outputs, batches):
                counted = np.flatnonzero(mask[:real])
                was_finite = np.isfinite(sums["loss"][0])
                for name, column in columns.items():
                    sums.add(name, float(column[counted].sum(dtype=np.float64)), len(counted))
                if was_finite and not np.isfinite(sums["loss"][0]):
                    self._blame_labels(span)
        return sums

    def _blame_labels(self, span: range) -> None:
        fault = label_fault(
            device_fields(internal.view_of(self._dataset).read(span))[0],
            functools.partial(preprocessed, self._preprocess),
            functools.partial(self._score, modes.for_evaluation(nnx.clone(self._model))),
        )
        if fault:
            raise ValueError(f"In rows {span.start} to {span.stop - 1}: {fault}")
