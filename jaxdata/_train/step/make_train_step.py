"""`make_train_step`: the step of `fit`, for a loop of the user's own."""

import itertools
import weakref
from typing import Any

import jax
from flax import nnx

from jaxdata._core.identity.walker import snapshot
from jaxdata._device.dtypes import device_fields
from jaxdata._train.metrics import MINUS, PLAIN, ROWS, SKIPPED, UNLABELLED
from jaxdata._train.step import flat
from jaxdata._train.step.batches import Arrays, Preprocess
from jaxdata._train.step.objective import Loss
from jaxdata._train.step.step import Step, TrainStep, check_functions


def make_train_step(loss: Loss | None = None, *, preprocess: Preprocess | None = None) -> TrainStep:
    """A compiled `step(model, optimizer, batch, key) -> {name: scalar}` for your own loop.

    It updates the model and the `nnx.Optimizer` in place. Given the key
    `jax.random.fold_in(jax.random.key(seed), step)` it does what `fit` does at that step. It never
    waits for the device, so it does not check that the loss is finite.

    It donates nothing and takes one step per call, so `fit` is faster on small models. It walks the
    model again only when an attribute has been rebound.

    Each call makes a quick check for changed values, and traces again if it finds one. The check
    starts at the loss, the preprocessing and the model's class and structure, and sees:

    - globals, captured variables and defaults of your functions, and of those that they call;
    - attributes of your objects, classes and modules that your code names, and of namespaces and
      Flax and Optax objects;
    - every item of containers and NumPy arrays, and a replaced JAX array.

    It does not see globals of installed packages, the insides of their objects (such as absl
    flags), files or the environment. It reads a captured NumPy array whole each time, so keep a
    large table in a JAX array.

    Args:
        loss: `loss(model, batch, key)`, giving one value per example and optionally a dict of
            metrics. By default `losses.cross_entropy` on `X` and `y`.
        preprocess: `preprocess(batch, key)`, compiled into the step.

    Example:
        >>> import jax, optax
        >>> from flax import nnx
        >>> model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        >>> batch = {"X": np.eye(2, dtype="float32"), "y": np.array([0, 1])}
        >>> step = jd.make_train_step()
        >>> for s in range(10):
        ...     metrics = step(model, optimizer, batch, jax.random.key(s))
        >>> float(metrics["accuracy"])
        1.0
    """
    check_functions(loss=loss, preprocess=preprocess)
    plain = Step(loss, preprocess)
    # Captured values are an argument, so that a changed number is traced anew.
    compiled = jax.jit(lambda _, *arguments: plain(*arguments), static_argnums=(0, 1))
    known: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()

    def train_step(model: Any, optimizer: Any, batch: Any, key: Any) -> Arrays:
        flat.check_model(model)
        if not isinstance(optimizer, nnx.Optimizer):
            raise TypeError(
                "optimizer must be an nnx.Optimizer, as in nnx.Optimizer(model, optax.adam(1e-3), "
                f"wrt=nnx.Param); got {type(optimizer).__name__}."
            )
        objects, variables = (model, optimizer), known.get(optimizer)
        if variables is None or not variables.are_those_of(model):
            variables = known[optimizer] = _Watched(objects)
        leaves = variables.read(objects)
        arguments = variables.structure, leaves, device_fields(batch), key
        if isinstance(leaves[0], jax.core.Tracer):
            # The caller, such as `fit`, is tracing, and must not get an earlier trace.
            leaves, metrics = plain(*arguments)
        else:
            leaves, metrics = compiled(snapshot(loss, preprocess, type(model)), *arguments)
        variables.write(objects, leaves)
        private = ROWS, UNLABELLED, SKIPPED, MINUS, PLAIN
        return {name: value for name, value in metrics.items() if name not in private}

    return train_step


class _Watched(flat.Variables):
    """The variables of a model and its optimizer, and whether an attribute has been rebound since.

    Comparing every attribute with what it was takes microseconds. Flax's own caches, such as
    `nnx.cached_partial`, don't look, and would go on training a layer that has been replaced.
    """

    def __init__(self, objects: tuple) -> None:
        super().__init__(objects)
        self._model = weakref.ref(objects[0])
        self._metadata = []
        #: Lists and views of dicts, which show what those hold at any time.
        self._views: list = []
        for _, node in nnx.iter_graph(objects):
            match node:
                case nnx.Variable():
                    self._metadata.append(node.get_metadata)
                case list():
                    self._views.append(node)
                case dict():
                    self._views += node, node.values()
                case _ if isinstance(node, nnx.Pytree) or not jax.tree_util.all_leaves([node]):
                    self._views.append(getattr(node, "__dict__", {}).values())
        self._before = self._contents()

    def _contents(self) -> list:
        return list(itertools.chain(*self._views, *(get().values() for get in self._metadata)))

    def are_those_of(self, model: Any) -> bool:
        """Whether this is the same model, and it and the optimizer are made of the same parts."""
        return self._model() is model and flat.identical(self._contents(), self._before)
