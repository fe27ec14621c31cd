"""One exact pass over a dataset: `evaluate` and `predict`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxdata._checks import require
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import advise
from jaxdata._core.stream.buckets import Edges
from jaxdata._tokens import call_model
from jaxdata._train.evaluation.one_pass import BATCH_SIZE, OnePass
from jaxdata._train.evaluation.scoring import score
from jaxdata._train.step.batches import Arrays, Preprocess
from jaxdata._train.step.objective import Loss, per_example
from jaxdata._train.step.step import check_functions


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
    Class ids are aligned with `class_names(model)` by name.

    Sums are taken in float64. The last batch is padded, so a loss that compares rows must look at
    `_mask`. If the loss reports `_count`, the means are over items instead of rows.

    Args:
        model: A Flax NNX module.
        dataset: The rows to score.
        preprocess: `preprocess(batch, None)`: it gets no key, so it adds no noise.
        loss: As for `fit`. `batch["_mask"]` is false for padding. Batch `i` gets
            `jax.random.key(i)`.
        batch_size: Rows at a time, rounded up to a multiple of the devices.
        mesh: The devices to use, with the same default as in `fit`.
        buckets: As for `Dataset.stream`: pad each row only to its length bucket.

    Raises:
        ValueError: A label is outside the model's classes or of a class that it was not trained on;
            no row has a label; or -1 seems to be a class, because there are no class names and the
            only labels are -1 and +1, or -1, 0 and 1 for a model of three classes.

    Example:
        >>> from flax import nnx
        >>> rows = jd.from_arrays({"X": [[9.0, 0.0], [0.0, 9.0]] * 2, "y": [0, 1, 0, 0]})
        >>> jd.evaluate(nnx.Sequential(), rows)["accuracy"]  # this model's logits are X itself
        0.75
    """
    check_functions(preprocess=preprocess, loss=loss)
    scorer = OnePass(
        functools.partial(per_example, loss), model, dataset, preprocess, batch_size, mesh, buckets
    )
    means, rows = score(scorer, model)
    if rows < len(dataset) and jax.process_index() == 0:
        advise(f"Scored {rows} of {len(dataset)} rows; the rest have label -1 or are masked.")
    return means


def predict(
    model: nnx.Module,
    dataset: Dataset,
    *,
    preprocess: Preprocess | None = None,
    batch_size: int = BATCH_SIZE,
    mesh: Mesh | None = None,
    fn: Callable[[Any, Arrays], Any] | None = None,
    buckets: Edges | None = None,
) -> Any:
    """`model(batch["X"])` in evaluation mode, as a NumPy array with one row per example, in order.

    Packed rows also give the model their `segment_ids=` and `positions=`.
    `fn(model, batch)` replaces that call. It is compiled, and gets the preprocessed batch, whose
    `_mask` is false for padding. A result that is a tuple or dict gives one of such arrays.
    bfloat16 comes as float32. The other arguments are `evaluate`'s. Under `buckets`, results whose
    length follows the bucket's are padded with 0 to the longest.

    Example:
        >>> from flax import nnx
        >>> rows = jd.from_arrays({"X": np.ones((5, 2), "float32")})
        >>> model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> jd.predict(model, rows).shape
        (5, 3)
        >>> jd.predict(model, rows, fn=lambda model, batch: model(batch["X"]).argmax(-1)).shape
        (5,)
    """
    check_functions(preprocess=preprocess, fn=fn)

    def forward(model: Any, batch: Arrays, key: Any) -> Any:
        if fn is None:
            require(
                batch,
                "X",
                "predict calls the model on 'X'. Pass a preprocess= that makes it, such as "
                "jaxdata.preprocess.preprocess_batch or a preprocess.rename, or pass fn=.",
            )
        result = (fn or call_model)(model, batch)
        for leaf in jax.tree.leaves(result) or [result]:
            if not hasattr(leaf, "shape"):
                raise TypeError(
                    f"A prediction is an array or a dict of arrays, got {result!r:.80}."
                )
            if leaf.shape[:1] != batch["_mask"].shape:
                raise ValueError(
                    f"Expected one result for each of {len(batch['_mask'])} rows, got shape "
                    f"{list(leaf.shape)}."
                )
        return result

    predictor = OnePass(forward, model, dataset, preprocess, batch_size, mesh, buckets)
    # A bucket's view has its rows' positions in the dataset.
    places, parts = zip(
        *[
            (view.take(rows).rows if buckets else rows, part)
            for view, rows, part in predictor.outputs(model)
        ],
        strict=True,
    )
    return jax.tree.map(functools.partial(_joined, places), *parts)


def _joined(places: tuple, *parts: np.ndarray) -> np.ndarray:
    # NumPy would sum bfloat16 in bfloat16, and save it as raw bytes.
    dtype = np.float32 if parts[0].dtype == jnp.bfloat16 else parts[0].dtype
    shape = np.max([part.shape for part in parts], 0)[1:]
    whole = np.zeros((sum(map(len, places)), *shape), dtype)
    for rows, part in zip(places, parts, strict=True):
        whole[rows, *map(slice, part.shape[1:])] = part
    return whole
