"""One exact pass over a dataset: `evaluate` and `predict`."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh

from jaxdata._checks import FieldError
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import listing, log, whole_number
from jaxdata._core.stream.buckets import Edges, bucket_views
from jaxdata._core.view import View
from jaxdata._device.placement import Placement
from jaxdata._train import classes
from jaxdata._train.metrics import Sums
from jaxdata._train.step import flat, modes
from jaxdata._train.step.compile import Program
from jaxdata._train.step.diagnosis import device_fields, label_fault, noting_host_fields
from jaxdata._train.step.step import (
    COUNT,
    Arrays,
    Loss,
    Preprocess,
    check_counts,
    check_functions,
    per_example,
    preprocessed,
    with_mask,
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
    buckets: Edges | None = None,
) -> dict[str, float]:
    """The mean loss and metrics in evaluation mode, counting each row exactly once.

    Rows with label -1 are not counted, and `_weight` is ignored. The model is not changed.
    If `fit` or `restore` gave it its weights, class ids are aligned with training's by name.

    Args:
        model: A Flax NNX module.
        dataset: The rows to score.
        preprocess: `preprocess(batch, None)`: it gets no key, so it adds no noise.
        loss: As for `fit`. `batch["_mask"]` is false for padding. Batch `i` gets
            `jax.random.key(i)`.
        batch_size: Rows at a time, rounded up to a multiple of the devices.
        mesh: The devices to use; all of them by default.
        buckets: As for `Dataset.stream`: pad each row only to its length bucket.

    Raises:
        ValueError: A label is outside the model's classes or of a class that it was not
            trained on, or no row has a label.
    """
    check_functions(preprocess=preprocess, loss=loss)
    names = classes.remembered(model)
    scorer = Scorer(model, dataset, names, preprocess, loss, batch_size, mesh, buckets)
    means, rows = scorer.means(model)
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
    fn: Callable[[Any, Arrays], Any] | None = None,
) -> Any:
    """`model(batch["X"])` in evaluation mode, as a NumPy array with one row per example, in order.

    `fn(model, batch)` replaces that call. It is compiled, and gets the preprocessed batch, whose
    `_mask` is false for padding. A result that is a tuple or dict gives one of such arrays.
    bfloat16 comes as float32. The other arguments are `evaluate`'s.
    """
    check_functions(preprocess=preprocess, fn=fn)
    names, forward = classes.remembered(model), functools.partial(_predicted, fn or _forward)
    passes = _Pass(forward, model, dataset, names, preprocess, batch_size, mesh).outputs(model)
    whole, done = None, 0
    with contextlib.closing(passes):
        for _, part, real in passes:
            if whole is None:
                whole = jax.tree.map(functools.partial(_column_for, len(dataset)), part)
            for column, rows in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
                column[done : done + real] = rows[:real]
            done += real
    return whole


def _column_for(length: int, rows: np.ndarray) -> np.ndarray:
    # NumPy would sum bfloat16 in bfloat16, and save it as raw bytes.
    dtype = np.float32 if rows.dtype == jax.numpy.bfloat16 else rows.dtype
    return np.empty((length, *rows.shape[1:]), dtype)


def _predicted(fn: Callable[[Any, Arrays], Any], model: Any, batch: Arrays, key: Any) -> Any:
    result = fn(model, batch)
    leaves = jax.tree.leaves(result)
    if not leaves or not all(hasattr(leaf, "shape") for leaf in leaves):
        raise TypeError(f"A prediction is an array or a dict of arrays, got {result!r:.80}.")
    return result


def _forward(model: Any, batch: Arrays) -> Any:
    if "X" not in batch:
        fields = [name for name in batch if name != "_mask"]
        raise FieldError(
            f"predict calls the model on 'X', but the batch has {listing(fields)}. Pass "
            "preprocess=jaxdata.preprocess.preprocess_batch, a preprocess.rename, or fn=.",
            "X",
        )
    return model(batch["X"])


class _Span(NamedTuple):
    """The rows of one batch, in the dataset or in one of its buckets."""

    view: View
    rows: range


class _Pass:
    """`function(model, batch, key)` over a dataset, in evaluation mode. Repeats share one trace."""

    def __init__(
        self,
        function: Callable[[Any, Arrays, Any], Any],
        model: nnx.Module,
        dataset: Dataset,
        names: classes.Names,
        preprocess: Preprocess | None,
        batch_size: int,
        mesh: Mesh | None,
        buckets: Edges | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"Expected a Dataset to pass over once, got {type(dataset).__name__}. Give the "
                "dataset itself, not its stream or batches; for arrays, use jaxdata.from_arrays."
            )
        dataset._view.require_rows("evaluate on")
        flat.check_model(model)
        self._dataset, self._parts = dataset, [dataset]
        if buckets is not None:
            self._parts = [
                Dataset._of(view, dataset.info) for view in bucket_views(dataset._view, buckets)
            ]
            dataset = dataset.pad({name: edges[-1] for name, edges in buckets.items()})
        self._alignment = classes.Alignment(names, dataset._view)
        self._placement = Placement(mesh, flat.split(model)[1])
        # A small dataset is padded only to a power of two, so that few shapes are ever compiled.
        size = min(whole_number("batch_size", batch_size), 1 << (len(dataset) - 1).bit_length())
        self._size = size + -size % self._placement.count

        def apply(
            structure: flat.Structure, leaves: flat.Leaves, batch: Arrays, real: Any, index: Any
        ) -> Any:
            model, rows = modes.for_evaluation(structure.merge(leaves)), len(real)
            batch = with_mask(preprocessed(preprocess, batch), real)
            outputs = function(model, batch, jax.random.key(index))
            if wrong := [x.shape for x in jax.tree.leaves(outputs) if x.shape[:1] != (rows,)]:
                raise ValueError(
                    f"Expected one result for each of {rows} rows, got shape {list(wrong[0])}."
                )
            return outputs

        self.program = Program(
            lambda structure, _: functools.partial(apply, structure), (function, preprocess), model
        )

    def outputs(self, model: nnx.Module) -> Generator[tuple[_Span, Any, int], None, None]:
        """For each batch: its rows, the function's result, and how many rows are real."""
        placement, size = self._placement, self._size
        structure, leaves = flat.split(model)
        placement.check_equal(leaves)
        leaves = placement.place(leaves)
        self.program.follow(structure, leaves)
        running: collections.deque[tuple[_Span, Any]] = collections.deque()

        def oldest() -> tuple[_Span, Any, int]:
            span, outputs = running.popleft()
            return span, jax.tree.map(placement.to_host, outputs), len(span.rows)

        with contextlib.closing(self._batches()) as batches:
            for index, (span, batch) in enumerate(batches):
                # Padding is also cut off on the host, where no user code can lose it.
                real = batch.pop("_mask")
                numeric, host_fields = device_fields(batch)
                sent = placement.put_batch((self._alignment.apply(numeric), real), size)
                with placement.context(), noting_host_fields(host_fields):
                    if not index and self._alignment.unknown:
                        self._alignment.check(self._fields_read(leaves, *sent))
                    outputs = self.program(leaves, *sent, np.uint32(index))
                running.append((span, outputs))
                if len(running) > _IN_FLIGHT:
                    yield oldest()
        while running:
            yield oldest()

    def _batches(self) -> Generator[tuple[_Span, Any], None, None]:
        size = self._size
        for part in self._parts:
            (ordered,) = part.batches(size, "pad")._passes
            with contextlib.closing(ordered.read(self._placement.slots(size))) as batches:
                for start, batch in zip(itertools.count(0, size), batches):
                    yield _Span(ordered.view, range(start, min(start + size, len(part)))), batch

    def _fields_read(self, leaves: flat.Leaves, batch: Arrays, real: Any) -> list[str]:
        """The fields that the result depends on."""

        def result(batch: Arrays, *rest: Any) -> Any:
            return self.program.function(rest[0], batch, rest[1], np.uint32(0))

        jaxpr = jax.make_jaxpr(result)(batch, leaves, real).jaxpr
        used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
        return list(itertools.compress(sorted(batch), used))


class Scorer(_Pass):
    """Evaluation on one dataset, of a model whose weights may differ at each call."""

    def __init__(
        self,
        model: nnx.Module,
        dataset: Dataset,
        names: classes.Names,
        preprocess: Preprocess | None,
        loss: Loss | None,
        batch_size: int,
        mesh: Mesh | None,
        buckets: Edges | None = None,
    ) -> None:
        self._preprocess, self._score = preprocess, functools.partial(per_example, loss)
        super().__init__(self._score, model, dataset, names, preprocess, batch_size, mesh, buckets)

    def check(self, model: nnx.Module) -> list[str]:
        """The metrics' names. It raises, from the first batch, what would come after an epoch."""
        sums, _ = self._sums(model, batches=1)
        if not sums["loss"][1]:
            self.means(model)
        return list(sums)

    def means(self, model: nnx.Module) -> tuple[dict[str, float], int]:
        """Each metric's mean over the rows that count, and how many those are."""
        sums, rows = self._sums(model)
        if not sums["loss"][1]:
            raise ValueError(
                f"None of the {len(self._dataset):,} rows can be scored: every label is -1, as in "
                "test splits whose labels are withheld. Use a labelled split, or jaxdata.predict."
            )
        return sums.means(), rows

    def _sums(self, model: nnx.Module, batches: int | None = None) -> tuple[Sums, int]:
        sums, rows = Sums(loss=(0.0, 0.0)), 0
        with contextlib.closing(self.outputs(model)) as outputs:
            for span, (columns, mask), real in itertools.islice(outputs, batches):
                check_counts(columns)
                rows += int(mask[:real].sum())
                counts = (mask * columns.pop(COUNT, 1.0))[:real].astype(np.float64)
                counted = np.flatnonzero(counts)
                was_finite = np.isfinite(sums["loss"][0])
                for name, column in columns.items():
                    total = (column[counted] * counts[counted]).sum()
                    sums.add(name, float(total), float(counts.sum()))
                if was_finite and not np.isfinite(sums["loss"][0]):
                    self._blame_labels(model, span)
        return sums, rows

    def _blame_labels(self, model: nnx.Module, span: _Span) -> None:
        model, real = modes.for_evaluation(nnx.clone(model)), np.ones(len(span.rows), bool)
        fault = label_fault(
            self._alignment.apply(device_fields(span.view.read(span.rows))[0]),
            functools.partial(preprocessed, self._preprocess),
            lambda batch: self._score(model, with_mask(batch, real), jax.random.key(0)),
        )
        if fault:
            first, last = span.rows[0], span.rows[-1]
            where = f"rows {first} to {last}"
            if self._parts[0] is not self._dataset:
                where = (
                    f"a bucket's batch from {span.view.locate(first)} to {span.view.locate(last)}"
                )
            raise ValueError(f"In {where}: {fault}")
