"""`fit`: checking its arguments, and setting up the run."""

import contextlib
import math
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import partial
from typing import Any, Literal

import optax
from flax import nnx
from jax.sharding import Mesh

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import log, whole_number
from jaxdata._core.progress import Progress
from jaxdata._core.stream.stream import Stream, check_divides
from jaxdata._device.placement import Placement
from jaxdata._train import classes
from jaxdata._train.checkpoints.best import Best
from jaxdata._train.checkpoints.run import Checkpoints
from jaxdata._train.evaluation.validation import Validation, named_sets
from jaxdata._train.loop import hooks, logs
from jaxdata._train.loop.feed import open_feed
from jaxdata._train.loop.interrupts import SIGTERM_STATUS, Interrupts
from jaxdata._train.loop.loop import Loop
from jaxdata._train.loop.pace import Pace
from jaxdata._train.loop.schedule import Schedule
from jaxdata._train.metrics import History
from jaxdata._train.result import Result
from jaxdata._train.step import ema as averaging
from jaxdata._train.step import flat, optimizers
from jaxdata._train.step.step import Loss, Preprocess, Step, TrainStep, check_functions

_CHECKPOINT_EVERY = 1000
_INPUT_BOUND_FRACTION, _INPUT_BOUND_SECONDS = 0.25, 1.0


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
    validation: Dataset | Mapping[str, Dataset] | None = None,
    eval_every: int | None = None,
    log_every: int = 100,
    log_dir: str | os.PathLike[str] | None = None,
    callback: Callable[[int, dict[str, Any]], Any] | None = None,
    progress: bool = True,
    seed: int = 0,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 3,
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
        preprocess: `preprocess(batch, key)`, compiled into the step.
        loss: `loss(model, batch, key)`, giving one value per example and optionally a dict of such
            metrics; `losses.cross_entropy` by default. It is averaged, times `_weight` if present.
        train_step: `train_step(model, optimizer, batch, key) -> {name: scalar}`, to replace the
            whole update. `loss` is then used for validation only.
        accumulate: Split each preprocessed batch into this many micro-batches, to save memory.
            A step is still one batch and one update.
        ema: The decay, such as 0.999, of an average of the weights. Validation scores the
            average, and `Result.ema_model` holds it.
        validation: A Dataset to `evaluate` on, at the end and every `eval_every` steps. Its
            class ids are aligned with the stream's by name. Or several, by name:
            `{"val": a, "shifted": b}` gives `val_loss` and `shifted_loss`.
        eval_every: Steps between validations; an epoch by default.
        log_every: Steps between history entries.
        log_dir: A folder for TensorBoard events and history.jsonl.
        callback: `callback(step, metrics)`, called with each history entry. It may read or change
            the model, and return True to stop.
        progress: Whether to show progress on stderr.
        seed: Step `s` gets the key `jax.random.fold_in(jax.random.key(seed), s)`.
        checkpoint_dir: A folder to save to, and to carry on from if it holds a checkpoint.
            SIGTERM then saves, and raises `SystemExit(143)`.
        checkpoint_every: Steps between checkpoints, 1,000 by default. The last step is saved too.
        keep_checkpoints: How many of the newest to keep.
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
        ValueError: A label is outside the model's classes, or `checkpoint_dir` is in use or of
            another run.
        FloatingPointError: The loss or a parameter stopped being finite.
    """
    flat.check_model(model)
    check_functions(preprocess=preprocess, loss=loss, train_step=train_step, callback=callback)
    if loss is not None and train_step is not None and validation is None:
        raise ValueError("train_step replaces loss, which only validation would use. Pass one.")
    _check_batches(stream, checkpoint_dir, resident, steps_per_dispatch, donate)
    if steps_per_dispatch != "auto":
        steps_per_dispatch = whole_number("steps_per_dispatch", steps_per_dispatch)
    seed, keep = _seed(seed), whole_number("keep_checkpoints", keep_checkpoints)
    step = Step(
        loss, preprocess, train_step, _micro_batches(accumulate, train_step, stream), _decay(ema)
    )
    best = Best(keep_best, sets := named_sets(validation))
    if keep_best is not None and checkpoint_dir is None:
        raise ValueError("keep_best keeps a checkpoint, so it needs checkpoint_dir.")
    log_folder = None if log_dir is None else logs.folder_of(log_dir)
    epoch = None
    if isinstance(stream, Stream):
        epoch = Fraction(len(stream._plan.view.rows), stream.batch_size)
    schedule = Schedule(
        last=_last_step(steps, epochs, epoch),
        log=whole_number("log_every", log_every),
        validate=_period("eval_every", eval_every, epoch, "validation", validation),
        save=_period(
            "checkpoint_every",
            checkpoint_every,
            _CHECKPOINT_EVERY,
            "checkpoint_dir",
            checkpoint_dir,
        ),
    )
    with contextlib.ExitStack() as held:
        interrupts = held.enter_context(Interrupts(catch_sigterm=checkpoint_dir is not None))
        placement = Placement(mesh, flat.split(model)[1])
        optimizer = optimizers.as_nnx(model, optimizer)
        objects = model, optimizer
        # A custom step may train parameters with optimizers of its own.
        trained = optimizer.wrt if train_step is None else nnx.Any(optimizer.wrt, nnx.Param)
        averaging.attach(model, optimizer, None if ema is None else trained)
        if isinstance(stream, Stream):
            _check_stream(stream, placement)
        if placement.hosts > 1:
            identity = stream.get_state() | {"step": 0} if isinstance(stream, Stream) else {}
            settings = {f"the stream's {name}": value for name, value in identity.items()}
            settings |= {"seed": seed, "the steps to run, log and save at": schedule}
            settings |= {"accumulate": step.accumulate, "ema": step.ema, "keep_best": keep_best}
            placement.agree(settings)
        saved = checkpoints = None
        if checkpoint_dir is not None:
            assert isinstance(stream, Stream)
            checkpoints = Checkpoints(checkpoint_dir, keep, objects, stream, seed, placement, best)
            saved = held.enter_context(contextlib.closing(checkpoints)).resume()
        if saved:
            optimizers.set_batches_seen(optimizer, placement, saved["step"])
        first, names = optimizers.batches_seen(optimizer, placement), classes.names_of(stream)
        history = History(saved or {})
        shown = bool(progress) and placement.is_main
        bar = Progress("fit", schedule.last, "steps", done=first, enabled=shown, keep=True)
        scorer, pace = Validation(sets, objects, stream, step, mesh, placement), Pace()
        has_work = schedule.last is None or first < schedule.last
        scoring: list[hooks.Hook] = [partial(hooks.log, history, schedule)]
        if sets:
            scoring.append(partial(hooks.validate, history, schedule, scorer))
        scoring.append(partial(hooks.show_progress, history, bar))
        if log_folder is not None and placement.is_main and has_work:
            written = logs.Logs(log_folder, first, history, pace, optimizer)
            scoring.append(held.enter_context(contextlib.closing(written)))
        saving: list[hooks.Hook] = []
        if checkpoints is not None:
            saving.append(partial(hooks.save, history, schedule, checkpoints, scorer.names))

        def conclude(step: int, in_order: list[hooks.Hook]) -> None:
            """End the history with this step, validated, if the loop didn't know it was last."""
            event = hooks.Event(step, trained=False, last=True)
            for hook in in_order:
                hook(event)

        def result(step: int) -> Result:
            speed = pace.examples_per_second, pace.input_wait
            averaged = averaging.averaged_model(*objects)
            return Result(history.entries, step, optimizer, *speed, averaged, tuple(sets))

        def exit_if_terminated() -> None:
            """For a SIGTERM that came while there was nothing left to save."""
            if checkpoints is not None and placement.any_host(interrupts.terminated):
                raise SystemExit(SIGTERM_STATUS)

        feed = held.enter_context(contextlib.closing(open_feed(stream, placement, resident)))
        if saved or has_work:
            classes.warn_if_renumbered(model, names)
            classes.remember(model, names)
        if placement.is_main:
            _warn_before_run(stream, first, schedule.last, resumed=bool(saved))
        if not has_work:
            conclude(first, scoring + saving * bool(saved))
            exit_if_terminated()
            return result(first)
        loop = Loop(
            objects=objects,
            step=step,
            feed=feed,
            placement=placement,
            schedule=schedule,
            history=history,
            seed=seed,
            steps_per_dispatch=steps_per_dispatch,
            donate=isinstance(stream, Stream) if donate == "auto" else donate,
            progress=bar,
            interrupts=interrupts,
            pace=pace,
        )
        in_order, call_back = list(scoring), None
        if callback is not None:
            programs = [loop.program, *scorer.programs]
            in_order.append(call_back := hooks.CallBack(callback, placement, programs))
        in_order += saving
        if placement.is_main:
            in_order.append(hooks.WarnOfUnusedData(history))
        with bar:
            end = loop.run(first, in_order)
            if end.stopped:
                conclude(end.step, scoring + saving)
        exit_if_terminated()
    if call_back is not None and call_back.missed_a_change:
        warnings.warn(
            "A Python value that the step or the validation reads changed during the run, and fit "
            "did not notice: it went on with the old value. Keep the value in an nnx.Variable of "
            "the model, and set that in the callback.",
            stacklevel=2,
        )
    _warn_after_run(end, first, schedule.last, pace, placement, stream)
    return result(end.step)


def _check_batches(
    stream: Any, checkpoint_dir: Any, resident: Any, steps_per_dispatch: Any, donate: Any
) -> None:
    for name, switch in {"resident": resident, "donate": donate}.items():
        if not isinstance(switch, bool) and switch != "auto":
            raise ValueError(f'{name} must be True, False or "auto", got {switch!r}.')
    if isinstance(stream, Stream):
        return
    if isinstance(stream, Dataset | Mapping | str) or not isinstance(stream, Iterable):
        raise TypeError(
            f"fit takes a Stream or an iterable of batches, got {type(stream).__name__}. Pass "
            "dataset.stream(batch_size); for arrays, jaxdata.from_arrays makes the dataset."
        )
    asked = {
        "checkpoint_dir": checkpoint_dir is not None,
        "resident=True": resident is True,
        "steps_per_dispatch": steps_per_dispatch not in ("auto", 1),
    }
    if refused := [name for name, is_asked in asked.items() if is_asked]:
        raise ValueError(
            f"{refused[0]} needs a Stream, which can be read at any step; got "
            f"{type(stream).__name__}. Pass dataset.stream(batch_size)."
        )


def _check_stream(stream: Stream, placement: Placement) -> None:
    stream._check_open()
    held = len(stream._slots)
    if held not in (stream.batch_size, stream.batch_size / placement.hosts):
        raise ValueError(
            f"The stream's shard= holds {held} of each {stream.batch_size} rows, but "
            f"{placement.hosts} host(s) train. Leave shard= out: fit shares the rows out itself."
        )
    placement.slots(stream.batch_size)


def _micro_batches(accumulate: Any, train_step: Any, stream: Any) -> int:
    count = whole_number("accumulate", accumulate)
    if count > 1 and train_step is not None:
        raise ValueError("accumulate is part of fit's own update, which train_step replaces.")
    if isinstance(stream, Stream):
        check_divides(stream.batch_size, count, "micro-batches")
    return count


def _decay(ema: Any) -> float | None:
    if ema is not None and not (isinstance(ema, numbers.Real) and 0 < float(ema) < 1):
        raise ValueError(f"ema must be a decay above 0 and below 1, such as 0.999; got {ema!r}.")
    return None if ema is None else float(ema)


def _seed(seed: Any) -> int:
    if whole_number("seed", seed, 0) >= 2**32:
        raise ValueError(f"seed must be below 2**32, as JAX ignores the higher bits; got {seed}.")
    return int(seed)


def _last_step(steps: Any, epochs: Any, epoch: Fraction | None) -> int | None:
    if epochs is None and (steps is not None or epoch is None):
        return None if steps is None else whole_number("steps", steps, 0)
    if epoch is None:
        raise ValueError("epochs needs a Stream, whose rows can be counted. Pass steps instead.")
    if epochs is None or steps is not None:
        raise ValueError("Pass either steps or epochs, to say when the endless stream should stop.")
    if isinstance(epochs, bool) or not isinstance(epochs, numbers.Real):
        raise TypeError(f"epochs must be a number, got {epochs!r}.")
    if not 0 <= float(epochs) < math.inf:
        raise ValueError(f"epochs must be finite and not negative, got {epochs}.")
    return math.ceil(Fraction(str(epochs)) * epoch)  # by way of text, so that 0.1 is a tenth


def _period(name: str, value: Any, default: Any, needs: str, subject: Any) -> Any:
    if subject is None and value is not None:
        raise ValueError(f"{name} does nothing without {needs}. Pass both or neither.")
    if subject is None:
        return None
    return default if value is None else whole_number(name, value)


def _warn_before_run(stream: Any, first: int, last: int | None, resumed: bool) -> None:
    if last is not None and first >= last:
        warnings.warn(
            f"Nothing was trained: the {'checkpoint' if resumed else 'optimizer'} is at step "
            f"{first} and the run is to stop at step {last}. steps and epochs count from the very "
            f"start; raise them{', or pass another checkpoint_dir' if resumed else ''}.",
            stacklevel=3,
        )
    elif isinstance(stream, Stream) and stream.step not in (0, first):
        warnings.warn(
            f"The stream was moved on to step {stream.step}, but fit reads it from step {first}, "
            f"where the {'checkpoint' if resumed else 'optimizer'} is. To start at the stream's "
            f"position, pass an nnx.Optimizer after setting optimizer.step[...] = {stream.step}. "
            "To look at a batch without moving the stream, use stream.at(0).",
            stacklevel=3,
        )


def _warn_after_run(
    end: hooks.Event, first: int, last: int | None, pace: Pace, placement: Placement, stream: Any
) -> None:
    if not end.stopped and (end.step == first or (last is not None and end.step < last)):
        goal = "" if last is None else f" of {last}"
        warnings.warn(
            f"The batches ran out at step {end.step}{goal}. Dataset.stream gives endless ones.",
            stacklevel=3,
        )
    bound = pace.input_wait >= _INPUT_BOUND_FRACTION and pace.waited >= _INPUT_BOUND_SECONDS
    if bound and placement.is_main:
        log.warning(
            "The input is the bottleneck: the device waited for data %.0f%% of the time. Decode "
            "once with Dataset.cache, move a slow transform into preprocess=, or give the stream "
            "processes= if it runs your Python code. `jaxdata bench` times reading and decoding.",
            100 * pace.input_wait,
        )
