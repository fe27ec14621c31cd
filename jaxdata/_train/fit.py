"""`fit`: the one door to training."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import optax
from flax import nnx
from jax.sharding import Mesh

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import optional_number, whole_number
from jaxdata._core.stream.stream import Stream
from jaxdata._device.placement import Placement
from jaxdata._train import arguments
from jaxdata._train.job import Job, Watching
from jaxdata._train.loop.interrupts import Interrupts
from jaxdata._train.loop.run import Run
from jaxdata._train.loop.schedule import Schedule
from jaxdata._train.result import Result
from jaxdata._train.step import flat, optimizers
from jaxdata._train.step.batches import Preprocess
from jaxdata._train.step.objective import Loss
from jaxdata._train.step.step import Step, TrainStep, check_functions


def fit(
    model: nnx.Module,
    optimizer: optax.GradientTransformation | nnx.Optimizer | None,
    stream: Stream | Iterable[Mapping[str, Any]],
    *,
    steps: int | None = None,
    epochs: float | None = None,
    preprocess: Preprocess | None = None,
    loss: Loss | None = None,
    train_step: TrainStep | None = None,
    accumulate: int = 1,
    ema: float | None = None,
    validation: Dataset | Callable | Mapping[str, Dataset | Callable] | None = None,
    eval_every: int | None = None,
    eval_batch_size: int | None = None,
    log_every: int = 100,
    log_dir: str | os.PathLike[str] | None = None,
    callback: Callable[[int, dict[str, Any]], Any] | None = None,
    progress: bool = True,
    seed: int = 0,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 3,
    keep_every: int | None = None,
    keep_best: str | tuple[str, str] | None = None,
    mesh: Mesh | None = None,
    resident: bool | Literal["auto"] = "auto",
    steps_per_dispatch: int | Literal["auto"] = "auto",
    donate: bool | Literal["auto"] = "auto",
) -> Result:
    """Train `model` in place. It is whole and usable after an exception or Ctrl-C.

    Args:
        model: A Flax NNX module.
        optimizer: An Optax transformation, which starts at step 0; or an `nnx.Optimizer`, which
            trains the variables of its `wrt` and starts after the batches that it has seen.
            None is for a `train_step` whose optimizers are inside the model.
        stream: A Stream, which is read by step and does not move; or any iterable of batches.
        steps: The step to stop at. Without it, an iterable is read to its end.
        epochs: Instead of `steps`, passes over the Stream's rows, rounded up to a whole step.
            They add up over its phases.
        preprocess: `preprocess(batch, key)`, compiled into the step.
        loss: `loss(model, batch, key)`, giving one value per example and optionally a dict of
            metrics, per example or scalar; `losses.cross_entropy` by default. It is averaged, times
            `_weight` if present.
        train_step: `train_step(model, optimizer, batch, key) -> {name: scalar}`, to replace the
            whole update. `loss` is then used for validation only.
        accumulate: Split each preprocessed batch into this many micro-batches, to save memory.
            A step is still one batch and one update.
        ema: The decay, such as 0.999, of an average of the weights. Validation scores the
            average, and `Result.ema_model` holds it.
        validation: A Dataset to `evaluate` on, at the end and every `eval_every` steps. Its
            class ids are aligned with the stream's by name. Or several, by name:
            `{"val": a, "shifted": b}` gives `val_loss` and `shifted_loss`. A function
            `fn(model) -> {name: number}` may stand for any of them. It gets a copy of the model in
            evaluation mode, with the averaged weights if there are any.
        eval_every: Steps between validations; an epoch by default.
        eval_batch_size: Rows that validation scores at a time. By default those of a training
            micro-batch, or 256 for an iterable that has no `batch_size`.
        log_every: Steps between history entries.
        log_dir: A folder for TensorBoard events and history.jsonl.
        callback: `callback(step, metrics)`, called with each history entry. It may read or change
            the model, and return True to stop, or a dict of numbers to add to the entry.
        progress: Whether to show progress on stderr.
        seed: Step `s` gets the key `jax.random.fold_in(jax.random.key(seed), s)`.
        checkpoint_dir: A folder to save to, and to carry on from if it holds a checkpoint.
            The finished steps are saved before an error is raised, and on SIGTERM, which then
            raises `SystemExit(143)`.
        checkpoint_every: Steps between checkpoints, 1,000 by default. The last step is saved too.
        keep_checkpoints: How many of the newest to keep.
        keep_every: The checkpoints at multiples of this step are never pruned.
        keep_best: A metric whose best checkpoint is kept too, for `restore(best=True)`: a name
            that ends in "loss", or a pair such as `("val_accuracy", "max")`.
        mesh: The devices to train on; all of them by default.
        resident: Whether to keep the data on the device and send only row numbers. "auto" does for
            decoded data without a transform, on one host, within a quarter of the free memory.
        steps_per_dispatch: Steps in one call to the device. "auto" takes up to 32 on data that
            is resident or only copied, but one on the CPU when the step has convolutions.
        donate: Whether a step may overwrite its input weights. "auto" allows it for a Stream; any
            other iterable can then see the current model as it makes a batch.

    Raises:
        ValueError: A label is outside the model's classes, `checkpoint_dir` is in use or of
            another run, or the stream is not at the optimizer's step or in its order.
        FloatingPointError: The loss or a parameter stopped being finite. It names the rows.

    Example:
        >>> import optax
        >>> from flax import nnx
        >>> x = np.random.default_rng(0).normal(size=(80, 2)).astype("float32")
        >>> train, held_out = jd.from_arrays({"X": x, "y": x.argmax(1)}).split([0.8, 0.2])
        >>> model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> result = jd.fit(model, optax.adam(0.3), train.stream(16), epochs=5, validation=held_out)
        >>> result.step, result.history[-1]["val_accuracy"] > 0.8
        (20, True)
    """
    flat.check_model(model)
    check_functions(preprocess=preprocess, loss=loss, train_step=train_step, callback=callback)
    if loss and train_step and validation is None:
        raise ValueError("train_step replaces loss, which only validation would use. Pass one.")
    seed, epoch = arguments.seed(seed), arguments.epochs_of(stream)
    sets = arguments.validation_sets(validation)
    speed = arguments.speed(stream, resident, steps_per_dispatch, donate)
    saving = arguments.saving(stream, checkpoint_dir, keep_checkpoints, keep_every, keep_best, sets)
    eval_batch_size = optional_number("eval_batch_size", eval_batch_size)
    watching = Watching(sets, eval_batch_size, arguments.log_folder(log_dir), callback, progress)
    micro_batches = arguments.micro_batches(accumulate, train_step)
    step = Step(loss, preprocess, train_step, micro_batches, arguments.decay(ema))
    schedule = Schedule(
        last=arguments.last_step(steps, epochs, epoch),
        log=whole_number("log_every", log_every),
        validate=arguments.period("eval_every", eval_every, epoch, "validation", validation),
        save=arguments.period("checkpoint_every", checkpoint_every, 1000, "checkpoint_dir", saving),
    )
    with contextlib.ExitStack() as held:
        interrupts = Interrupts(saving is not None, held)
        placement = Placement(mesh, nnx.state(model))
        objects = model, optimizers.as_nnx(model, optimizer)
        job = Job(objects, stream, seed, step, schedule, placement, speed, watching, saving)
        arguments.check_hosts(job)
        return Run(job, interrupts, held).train()
