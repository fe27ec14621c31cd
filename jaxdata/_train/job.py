"""What `fit` hands on once it has checked its arguments. Nothing here changes during a run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flax import nnx

from jaxdata._device.placement import Placement
from jaxdata._train.loop.schedule import Schedule
from jaxdata._train.step.step import Step


class Speed(NamedTuple):
    """The switches that change no batch and no key."""

    resident: bool | str
    steps_per_dispatch: Any
    donate: bool


class Saving(NamedTuple):
    """Where checkpoints go, and which are kept."""

    directory: Any
    keep: int
    keep_every: int | None
    #: The `name`, `mode` and validation `data` of `keep_best`'s metric, or nothing.
    best: dict[str, Any]


class Job(NamedTuple):
    """What is trained, on what, where and how, and how that is scored and reported."""

    #: The model and its optimizer.
    objects: tuple[nnx.Module, nnx.Optimizer]
    #: A Stream, or any iterable of batches.
    stream: Any
    seed: int
    step: Step
    schedule: Schedule
    placement: Placement
    speed: Speed
    saving: Saving | None
    #: The validation sets and functions, by the prefix of their metrics.
    validation: Mapping[str, Any]
    eval_batch_size: int | None
    log_dir: Path | None
    callback: Callable | None
    progress: bool
