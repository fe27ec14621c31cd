"""What `fit` must know of Optax's wrappers, and an optimizer's count of batches."""

import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxdata._device.placement import on_own_mesh

# The attribute for (updates, batches), on an optimizer whose steps made not one update each.
_COUNTS = "jaxdata_counts"


def _refuse_update(*args: Any) -> Any:
    raise TypeError(
        "fit was given optimizer=None, so there is no optimizer to update with. Pass an Optax "
        "transformation such as optax.adam(1e-3), or a train_step that uses the model's own."
    )


# Stands in for optimizer=None. Its nnx.Optimizer only counts the batches.
_ABSENT = optax.GradientTransformation(optax.init_empty_state, _refuse_update)


def as_nnx(model: nnx.Module, optimizer: Any) -> nnx.Optimizer:
    """The optimizer itself, or one that applies a transformation to all parameters."""
    if optimizer is None:
        optimizer = _ABSENT
    if isinstance(optimizer, nnx.Optimizer):
        return optimizer
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an Optax transformation such as optax.adam(1e-3), or an "
            f"nnx.Optimizer; got {optimizer!r:.80}."
        )
    with on_own_mesh(nnx.state(model)), jax.transfer_guard("allow"):
        return nnx.Optimizer(model, optimizer, wrt=nnx.Param)


def batches_seen(optimizer: nnx.Optimizer) -> int:
    """The step to carry on from. `optimizer.step` counts updates, which a step may skip."""
    updates = int(on_host(optimizer.step))
    then, batches = getattr(optimizer, _COUNTS, (0, 0))
    return updates if updates < then else batches + updates - then


def set_batches_seen(optimizer: nnx.Optimizer, batches: int) -> None:
    """Have `batches_seen` give this number."""
    if batches_seen(optimizer) != batches:
        setattr(optimizer, _COUNTS, (int(on_host(optimizer.step)), batches))


def on_host(variable: nnx.Variable) -> np.ndarray:
    """A variable's value, whatever the transfer guard says."""
    with jax.transfer_guard("allow"):
        return np.asarray(variable.get_value())


def states(state: Any) -> Iterator[Any]:
    """Every named tuple in an Optax state, outermost first."""
    if isinstance(state, dict):
        state = [state[key] for key in sorted(state, key=str)]
    if hasattr(state, "_fields"):
        yield state
    if isinstance(state, tuple | list):
        for item in state:
            yield from states(item)


def parts(optimizer: nnx.Optimizer) -> list[str]:
    """The kinds of Optax state. Adam and AdamW hold the same arrays, and differ only here."""
    return [type(state).__name__ for state in states(optimizer.opt_state)]


def takes_value(tx: Any) -> bool:
    """Whether `update` accepts the loss. Wrappers such as `MultiSteps` do without saying so."""
    return isinstance(tx, optax.GradientTransformationExtraArgs) or any(
        parameter.name == "value" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(tx.update).parameters.values()
    )


def skipped_update(optimizer: nnx.Optimizer) -> Any:
    """Whether the last update was left out for its gradients; None if none ever is."""
    flags = []
    for state in states(nnx.as_pure(optimizer.opt_state)):
        match state:
            case optax.ApplyIfFiniteState():
                flags.append(~state.last_finite)
            case optax.MultiStepsState(skip_state={"should_skip": skipped}):
                flags.append(skipped)
    return jnp.stack(flags).any() if flags else None


def hyperparameters(objects: Any) -> list[nnx.Variable]:
    """The settings in the state of the objects' optimizers, but for those that a schedule sets."""
    found = []
    for _, node in nnx.iter_graph(objects):
        for state in states(node.opt_state if isinstance(node, nnx.Optimizer) else ()):
            if isinstance(state, optax.InjectStatefulHyperparamsState):
                names = sorted(state.hyperparams.keys() - state.hyperparams_states.keys())
                found += [state.hyperparams[name] for name in names]
            elif isinstance(state, optax.contrib.ScheduleFreeState):
                found.append(state.b1)
    return found


def learning_rate(optimizer: nnx.Optimizer) -> dict[str, float]:
    """`{"learning_rate": that of the last update}`, if `optax.inject_hyperparams` holds one."""
    for state in states(optimizer.opt_state):
        rate = getattr(state, "hyperparams", {}).get("learning_rate")
        if rate is not None and not rate.shape:
            return {"learning_rate": float(on_host(rate))}
    return {}


def at_evaluation_weights(model: nnx.Module, optimizer: nnx.Optimizer) -> nnx.Module:
    """The model to validate: under `schedule_free`, a copy with the averaged weights."""
    for state in states(optimizer.opt_state):
        if isinstance(state, optax.contrib.ScheduleFreeState):
            params = nnx.as_pure(nnx.state(model, optimizer.wrt))
            model = nnx.clone(model)
            with on_own_mesh(params):
                nnx.update(model, _averaged(nnx.as_pure(state), params))
    return model


@jax.jit
def _averaged(state: Any, params: Any) -> Any:
    def average(z: Any, y: Any) -> Any:
        if isinstance(z, optax.MaskedNode):  # another transformation trains this part
            return y
        return optax.contrib.schedule_free_eval_params(state._replace(z=z), y).astype(y.dtype)

    return jax.tree.map(average, state.z, params, is_leaf=lambda z: isinstance(z, optax.MaskedNode))
