"""A compiled function over each row of a dataset once, in order and in evaluation mode."""

import dataclasses
import functools
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import whole_number
from jaxdata._core.stream.batches import read_passes
from jaxdata._core.stream.buckets import Edges
from jaxdata._device.arrays import ahead
from jaxdata._device.dtypes import device_fields
from jaxdata._device.placement import Placement
from jaxdata._train import classes
from jaxdata._train.linen import refuse_training_mode
from jaxdata._train.step import flat, modes
from jaxdata._train.step.batches import Arrays, Preprocess, explaining_absent_fields, preprocessed
from jaxdata._train.step.compile import Program
from jaxdata._train.step.objective import with_mask

BATCH_SIZE = 256
_IN_FLIGHT = 2


@dataclasses.dataclass
class OnePass:
    """`function(model, batch, key)` over a dataset. Repeats share one trace."""

    function: Callable
    model: nnx.Module
    dataset: Dataset
    preprocess: Preprocess | None
    batch_size: int
    mesh: Any
    buckets: Edges | None = None

    def __post_init__(self) -> None:
        dataset = self.dataset
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"Expected a Dataset to pass over once, got {type(dataset).__name__}. Give the "
                "dataset itself, not its stream or batches; for arrays, use jaxdata.from_arrays."
            )
        dataset._view.require_rows("evaluate on")
        flat.check_model(self.model)
        self._placement = Placement(self.mesh, nnx.state(self.model))
        # A small dataset is padded only to a power of two, so that few shapes are ever compiled.
        size = min(
            whole_number("batch_size", self.batch_size), 1 << (len(dataset) - 1).bit_length()
        )
        self._size = size + -size % self._placement.count
        self._passes = dataset.batches(self._size, "pad", buckets=self.buckets)._passes
        self.alignment = classes.Alignment(classes.class_names(self.model), self._passes[-1].view)
        functions = self.function, self.alignment, self.preprocess
        self.program = Program(
            lambda structure, _: functools.partial(_apply, *functions, structure),
            functions,
            donate=False,
        )

    def outputs(self, model: nnx.Module) -> Generator:
        """For each batch: the view of its rows, their positions in it, and the function's result.

        Padding is cut off here, on the host, where no user code can lose it.
        """
        for view, rows, outputs in ahead(self._dispatch(model), _IN_FLIGHT):
            whole = jax.tree.map(self._placement.to_host, outputs)
            yield view, rows, _cut(whole, len(rows))

    def _dispatch(self, model: nnx.Module) -> Generator:
        placement = self._placement
        structure, leaves = flat.split(model)
        placement.check_equal(leaves)
        leaves = placement.place(leaves)
        self.program.follow(structure, leaves)
        # On a GPU a transfer queues behind the programs dispatched before it.
        for index, (view, rows, sent) in enumerate(ahead(self._send(), 1)):
            inputs: tuple = *sent, np.uint32(index)
            with placement.context():
                if self.alignment.unknown:
                    self.alignment.check(self.dataset._view, self.program.function, leaves, *inputs)
                outputs = self.program(leaves, *inputs)
                # Padding can't be cut from a scalar metric, so those rows are run again without.
                if len(rows) < self._size and not all(map(np.ndim, jax.tree.leaves(outputs))):
                    unpadded = device_fields(view.read(rows)), np.ones(len(rows), bool)
                    outputs = self.program(leaves, *unpadded, inputs[-1])
            yield view, rows, outputs

    def _send(self) -> Generator:
        placement, size = self._placement, self._size
        for each in self._passes:
            view = each.view
            for number, batch in enumerate(read_passes([each], placement.slots(size))):
                real = batch.pop("_mask")
                sent = placement.put_batch((device_fields(batch), real))
                yield view, range(len(view))[number * size :][:size], sent


@explaining_absent_fields()
def _apply(
    function: Callable,
    align: Callable,
    preprocess: Preprocess | None,
    structure: flat.Structure,
    leaves: flat.Leaves,
    batch: Arrays,
    real: Any,
    index: Any,
) -> Any:
    model = modes.for_evaluation(structure.merge(leaves))
    batch = with_mask(preprocessed(preprocess, align(batch)), real)
    with linen.intercept_methods(refuse_training_mode):
        return function(model, batch, jax.random.key(index))


def _cut(outputs: Any, rows: int) -> Any:
    return jax.tree.map(lambda x: x[:rows] if x.ndim else x, outputs)
