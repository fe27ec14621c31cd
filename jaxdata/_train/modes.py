"""Training and evaluation modes. Both act on the traced copy, so the user's flags stay as found."""

from typing import Any

from flax import nnx

_FLAGS = ("deterministic", "use_running_average")


def for_training(model: nnx.Module, optimizer: Any) -> None:
    """Leave evaluation mode unless only a part is in it, and pin the frozen batch norms."""
    modules = list(nnx.iter_modules(model))
    flags = [vars(module).get(name) for _, module in modules for name in _FLAGS]
    if any(flag is True for flag in flags) and not any(flag is False for flag in flags):
        model.train()
    trained = {path[:-1] for path, _ in nnx.to_flat_state(nnx.state(model, optimizer.wrt))}
    for path, module in modules:
        if isinstance(module, nnx.BatchNorm) and path not in trained:
            learnable = module.use_scale or module.use_bias
            module.use_running_average = module.use_running_average or learnable


def for_evaluation(model: nnx.Module) -> nnx.Module:
    """No dropout, and running averages, by both of Flax's conventions."""
    model.eval()
    return nnx.view(model, deterministic=True, use_running_average=True, raise_if_not_found=False)
