"""Training and evaluation modes. Both act on the traced copy, so the user's flags stay as found."""

from collections.abc import Iterable
from typing import Any

from flax import nnx

_FLAGS = ("deterministic", "use_running_average")
_Path = tuple[Any, ...]


def for_training(model: nnx.Module, optimizer: Any) -> None:
    """Leave evaluation mode unless only a part is in it, and pin the frozen batch norms."""
    modules = list(nnx.iter_modules(model))
    trained = dict(nnx.to_flat_state(nnx.state(model, optimizer.wrt)))
    flags = [
        (path, module, name, flag)
        for path, module in modules
        for name, flag in vars(module).items()
        if name in _FLAGS and isinstance(flag, bool | None)
    ]
    frozen = set()
    if flags and all(flag for *_, flag in flags):
        frozen = _frozen_parts(model, optimizer.wrt, trained) - {()}
        model.train()
    for path, module, name, flag in flags:
        # A fresh attention layer has no mode, and refuses to run its dropout.
        stays = not frozen.isdisjoint(_holders([(*path, name)]))
        if stays or flag is None:
            setattr(module, name, stays)
    owners = {path[:-1] for path in trained}
    for path, module in modules:
        if isinstance(module, nnx.BatchNorm) and path not in owners:
            learnable = module.use_scale or module.use_bias
            module.use_running_average = module.use_running_average or learnable


def _frozen_parts(model: nnx.Module, wrt: Any, trained: dict[_Path, Any]) -> set[_Path]:
    """The paths of the modules that `wrt` leaves out."""
    params = dict(nnx.to_flat_state(nnx.state(model, nnx.Param)))
    modules = dict(nnx.iter_modules(model))
    # A block without parameters is left out if `wrt` would not train one there.
    selects = nnx.filterlib.to_predicate(wrt)
    samples = {(path[-1], type(variable)): variable for path, variable in trained.items()}
    passed_over = {
        path
        for path in _holders(modules)
        if not any(selects((*path, name), variable) for (name, _), variable in samples.items())
    }
    return ((_holders(params) | passed_over) - _holders(trained)) & set(modules)


def _holders(paths: Iterable[_Path]) -> set[_Path]:
    return {path[:i] for path in paths for i in range(len(path))}


def for_evaluation(model: nnx.Module) -> nnx.Module:
    """No dropout, and running averages, by both of Flax's conventions."""
    model.eval()
    return nnx.view(model, deterministic=True, use_running_average=True, raise_if_not_found=False)
