"""Linen modules as NNX modules, with a training and an evaluation mode."""

import inspect
from collections.abc import Callable
from typing import Any

from flax import linen, nnx

#: The arguments by which Linen modules take their mode, and the value of each in training.
_TRAINING = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def from_linen(module: linen.Module, example: Any, *, rngs: nnx.Rngs) -> nnx.Module:
    """A Linen module as an NNX module, for `fit`, `evaluate`, `predict` and checkpoints.

    It starts in training mode, where dropout is on and `batch_stats` are updated; `eval()` and
    `train()` switch. The mode reaches the module as whichever of `train=`, `training=`,
    `is_training=`, `deterministic=` and `use_running_average=` its `__call__` names, or it
    has as a field.

    A Linen module that you bridged by hand raises in evaluation if it is called in training mode.

    Args:
        module: The Linen module, without variables.
        example: A batch of inputs, from which the variables get their shapes.
        rngs: For the initial weights and for dropout.

    Example:
        >>> from flax import linen, nnx
        >>> x = np.ones((1, 4), "float32")
        >>> model = jd.from_linen(linen.Dropout(0.5), x, rngs=nnx.Rngs(0))
        >>> jd.predict(model, jd.from_arrays({"X": x}))
        array([[1., 1., 1., 1.]], dtype=float32)
    """
    return FromLinen(module, example, rngs)


class FromLinen(nnx.Module):
    """Flax's bridge, which is `net`, called in the mode that `deterministic` says."""

    def __init__(self, module: linen.Module, example: Any, rngs: nnx.Rngs) -> None:
        self.deterministic = False
        dropped = []

        def watch(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
            result = method(*args, **kwargs)
            if isinstance(context.module, linen.Dropout) and context.module.rate and args:
                dropped.append(result is not args[0])
            return result

        with linen.intercept_methods(watch):
            self.net = nnx.bridge.ToNNX(module, rngs).lazy_init(example, method=self._call)
        if dropped and not any(dropped):
            raise ValueError(
                f"{type(module).__name__} would train with its dropout off. Name the mode in its "
                "signature, as in __call__(self, x, train=False), or give the dropout rate=0."
            )

    def _call(self, module: linen.Module, *args: Any, **kwargs: Any) -> Any:
        mode = {name: value != self.deterministic for name, value in _TRAINING.items()}
        takes = inspect.signature(type(module).__call__).parameters
        given = {name: mode.pop(name) for name in mode.keys() & takes}
        fields = {name: mode[name] for name in mode.keys() & vars(module)}
        return module.clone(parent=module.scope, **fields)(*args, **given | kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        options = {"method": self._call, "mutable": not self.deterministic and ["batch_stats"]}
        return self.net(*args, **options | kwargs)


def refuse_training_mode(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    """For `linen.intercept_methods` in evaluation: check the outermost module's mode."""
    if not context.module.path:
        bound = inspect.signature(context.orig_method).bind(*args, **kwargs)
        bound.apply_defaults()
        for name, value in (vars(context.module) | bound.arguments).items():
            if name in _TRAINING and value is _TRAINING[name]:
                raise ValueError(
                    f"A Linen module is evaluated with {name}={value}, so its dropout is on. "
                    "Give __call__ a train= or deterministic= argument, and wrap the module with "
                    "jaxdata.from_linen(module, example, rngs=nnx.Rngs(0)), which sets it."
                )
    return method(*args, **kwargs)
