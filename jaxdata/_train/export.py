"""`export`: a model as a compiled function in a file, which runs wherever JAX does."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from flax import linen, nnx

from jaxdata._checks import require
from jaxdata._core.errors import StrPath
from jaxdata._device.dtypes import device_fields
from jaxdata._tokens import call_model
from jaxdata._train.classes import class_names
from jaxdata._train.linen import refuse_training_mode
from jaxdata._train.step import flat, modes
from jaxdata._train.step.batches import Preprocess, preprocessed


def export(
    model: nnx.Module,
    path: StrPath,
    example: Any,
    *,
    preprocess: Preprocess | None = None,
    platforms: Sequence[str] = ("cpu", "cuda", "rocm", "tpu"),
) -> None:
    """Write what `predict` computes as a `jax.export` file, which needs neither jaxdata nor Flax.

    The function takes any number of rows, and runs on one device. Loading it takes
    `pip install jax flatbuffers`, of this JAX version or a later one. The file holds the weights,
    up to 2 GB. The class names go to `<path>.json`, as `{field: [names]}`.

    Args:
        model: A Flax NNX module.
        path: A local file.
        example: A batch as the function is to take it: a dict, of which it takes the numeric
            fields, or one array, which is `X`.
        preprocess: As for `predict`. It becomes part of the function.
        platforms: Where it can run. Name fewer if the model uses one platform's own kernels.

    Example:
        >>> import jax
        >>> from flax import nnx
        >>> jd.export(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), "model.jax", np.ones((1, 2), "float32"))
        >>> with open("model.jax", "rb") as file:
        ...     exported = jax.export.deserialize(bytearray(file.read()))
        >>> exported.call(np.ones((5, 2), "float32")).shape
        (5, 3)
    """
    flat.check_model(model)
    structure, leaves = flat.split(model)
    example = device_fields(example) if isinstance(example, Mapping) else example

    # Mapped over the rows, since much code calls `len` on a batch, which needs a fixed number.
    def on_row(row: Any) -> Any:
        batch = jax.tree.map(lambda x: x[None], row if isinstance(row, dict) else {"X": row})
        evaluated = modes.for_evaluation(structure.merge(leaves))
        batch = preprocessed(preprocess, batch)
        require(batch, "X", "export calls the model on 'X'. Pass a preprocess= that makes it.")
        result = call_model(evaluated, batch)
        return jax.tree.map(
            lambda y: y[0].astype("float32") if y.dtype == "bfloat16" else y[0], result
        )

    with jax.set_mesh(None), linen.intercept_methods(refuse_training_mode):
        leaves = jax.device_put(jax.device_get(leaves))
        inputs = jax.export.symbolic_args_specs(example, "batch, ...")
        data = jax.export.export(jax.jit(jax.vmap(on_row)), platforms=platforms)(inputs).serialize()
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    Path(f"{path}.json").write_text(json.dumps(class_names(model)))
