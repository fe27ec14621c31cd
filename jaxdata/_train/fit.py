"""`fit`: the one door to training."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import optax
from flax import nnx
from jax.sharding import Mesh

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import StrPath, optional_number, whole_number
from jaxdata._core.stream.stream import Stream
from jaxdata._device.placement import Placement
from jaxdata._train import arguments
from jaxdata._train.job import Job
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
    log_dir: StrPath | None = None,
    callback: Callable[[int, dict[str, Any]], Any] | None = None,
    progress: bool = True,
    seed: int = 0,
    checkpoint_dir: StrPath | None = None,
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
        stream: A Stream, which is read by step and does not move; or any iterable of batches. One
            `next` on a Stream beforehand does no harm, but one that is further ahead raises. An
            iterable is read one batch a step, on the calling thread and never ahead. Text and
            variable-length fields stay on the host, and 64-bit numbers are narrowed as by
            `to_device`.
        steps: The step to stop at. Without it, an iterable is read to its end. A step is one batch,
            however many updates it makes. A call with no step left to take warns.
        epochs: Instead of `steps`, passes over the Stream's rows, rounded up to a whole step. They
            add up over its phases: a batch, taken or skipped, counts as its share of its phase's
            rows.
        preprocess: `preprocess(batch, key)`, compiled into the step.
        loss: `loss(model, batch, key)`, giving one value per example and optionally a dict of
            metrics, per example or scalar; `losses.cross_entropy` by default. It is averaged, times
            `_weight` if present.
        train_step: `train_step(model, optimizer, batch, key) -> {name: scalar}`, to replace the
            whole update. `loss` is then used for validation only. It changes its arguments in
            place, but may not add variables or change their shapes. It applies `_weight` itself.
        accumulate: Split each preprocessed batch into this many micro-batches, to save memory. A
            step is still one batch and one update, and the gradient is the whole batch's within
            rounding. See Micro-batches below.
        ema: The decay, such as 0.999, of an average of the weights. Validation scores the average,
            and `Result.ema_model` holds it. It is updated after each step, debiased as in
            `optax.ema`, and kept in float32 or wider. It is scored with the model's current batch
            statistics, and carries on with the optimizer and with checkpoints.
        validation: A Dataset to `evaluate` on, at the end and every `eval_every` steps. Its class
            ids are aligned with the stream's by name. Or several, by name:
            `{"val": a, "shifted": b}` gives `val_loss` and `shifted_loss`. Each one's first batch
            is tried before training starts. A function `fn(model) -> {name: number}` may stand for
            any of them. On every host, it gets a copy of the model in evaluation mode, with the
            averaged weights if there are any.
        eval_every: Steps between validations; an epoch by default.
        eval_batch_size: Rows that validation scores at a time. By default those of a training
            micro-batch, or 256 for an iterable that has no `batch_size`. A larger number is faster,
            and needs more memory.
        log_every: Steps between history entries.
        log_dir: A local or mounted folder for TensorBoard events and history.jsonl. See Logs below.
        callback: `callback(step, metrics)`, called with each history entry. It may read or change
            the model, and return True to stop, or a dict of numbers to add to the entry. It runs on
            every host, after validation and before a checkpoint. Arrays that it keeps stay valid. A
            run that it stopped carries on when it is started again, which suits a time limit.
        progress: Whether to show progress on stderr.
        seed: Step `s` gets the key `jax.random.fold_in(jax.random.key(seed), s)`. With `preprocess`
            that is split in two: the first half goes to it, and the second to the loss or
            `train_step`. Dropout uses the model's own `nnx.Rngs`.
        checkpoint_dir: A folder to save to, and to carry on from if it holds a checkpoint.
            The finished steps are saved before an error is raised, and on SIGTERM, which then
            raises `SystemExit(143)`.
        checkpoint_every: Steps between checkpoints, 1,000 by default. The last step is saved too.
        keep_checkpoints: How many of the newest to keep.
        keep_every: The checkpoints at multiples of this step are never pruned.
        keep_best: A metric whose best checkpoint is kept too, for `restore(best=True)`: a name that
            ends in "loss", or a pair such as `("val_accuracy", "max")`. If a finished run is
            extended, the validation at its old end still competes.
        mesh: The devices to train on. By default the mesh that the weights are on, else that of
            `jax.set_mesh`, else all devices. Its axes may be Auto or Explicit: the step runs with
            Auto axes, and the weights come back on this mesh.
        resident: Whether to keep the data on the device and send only row numbers. "auto" does on
            one host, for data that is in memory or cached, has no transform, `batch_transform` or
            `buckets`, and fits in a quarter of the free memory (1 GiB on the CPU). It is sent 8 MiB
            at a time, for each phase. If the device then runs out of memory, the run warns and goes
            on from the stream, provided that it has a rollback copy. Under `damaged="replace"`,
            data that is not decoded yet can't be resident.
        steps_per_dispatch: Steps in one call to the device. "auto" takes up to 32, and no more than
            take 0.3 s, on resident data, or on up to 2 MiB of batches that one host only copies. It
            takes one on the CPU if the step has convolutions, whose gradients XLA runs slowly
            inside a loop. With `buckets` or a `batch_transform` it is always one.
        donate: Whether a step may overwrite its input weights. "auto" allows it for a Stream; any
            other iterable can then see the current model as it makes a batch. Only `fit`'s own
            copies are donated, never an array that you hold.

    Raises:
        ValueError: A label is outside the model's classes, a `_weight` is negative, an integer is
            too large for the device, a validation set overlaps the training data, `checkpoint_dir`
            is in use or of another run, or the stream is not at the optimizer's step or in its
            order.
        FloatingPointError: The loss or a parameter stopped being finite. It names the rows. On
            several hosts, a bad training label is reported this way too.

    Modes:
        They are set on a traced copy, so the model's own flags stay as they are.

        - A model that is wholly in evaluation mode trains in training mode, apart from the blocks
          that the optimizer's `wrt` leaves out. One that is partly in it keeps those parts so.
        - A layer with no mode yet, such as a fresh `nnx.MultiHeadAttention`, is in training mode.
        - An `nnx.BatchNorm` whose parameters are outside `wrt` uses its running averages, and does
          not update them.

    Micro-batches:
        `preprocess` runs on the whole batch first. Under `accumulate=k`, micro-batch `i` is then
        every `k`-th row from row `i`, and its loss gets the key folded with `i`. Batch
        normalisation, and a loss that compares rows, see only a micro-batch. A Stream's batch size
        must be a multiple of `k` that leaves a row for each device; an iterable's batch is padded
        with masked rows. It is refused with `train_step`. On the CPU a step with convolutions is
        unrolled, which saves less memory.

    Optax wrappers:
        - Those that take `value=`, such as `reduce_on_plateau`, get the step's training loss,
          inside `MultiSteps` too.
        - A step that `apply_if_finite` or `should_skip_update_fn` skips may have a loss that is not
          finite. It changes no batch statistics and is left out of the history, with one warning.
        - Under `schedule_free`, validation and `restore(best=True)` use the evaluation weights, but
          the model holds the training weights. Convert them when training is over; to get the
          optimizer of a finished run, call `fit` again.

            state = nnx.as_pure((result.optimizer.opt_state, nnx.state(model, nnx.Param)))
            nnx.update(model, optax.contrib.schedule_free_eval_params(*state))

    Overlap with validation data:
        A set overlaps if it has a row of the same source, arrays or file as the training data, or
        of a copy of a file. Of over 20,000 files of equal sizes, only those of equal names are
        compared. Rows that are merely equal don't count, and a window counts as its row at offset
        0. A set whose name starts with "train" is not checked.

    Logs:
        The main host writes each entry as it is made, with `null` for NaN. It adds
        `examples_per_second` and `input_wait` since the entry before, `items_per_second` beside
        `items`, and `learning_rate` under `optax.inject_hyperparams`. A run takes the log over from
        its own first step: later lines move to replaced.jsonl, and TensorBoard hides their events.

    Checkpoints:
        - Training waits only for the arrays to be copied to host memory, or for the save before.
          The end of a run waits for the save. A failed save raises at the next log, or at the end.
        - Frozen weights are stored once if they are over a tenth of the model. Each save compares
          their checksums, and writes any that changed. Other files in the folder are left alone.
        - On resuming, a value under `optax.inject_hyperparams` that is given otherwise than last
          time takes effect. One that is given as before carries on from where the run moved it. A
          validation or callback that failed is not repeated.
        - With no step left to take, other settings raise, as does a `steps` that the run was never
          given. Functions and the optimizer are compared by their code and the values that they
          read, where those can be digested, and the model by its float and function attributes. A
          stream's transform has changed if its code and its first rows both have. `steps=0` loads a
          run whatever its settings.
        - SIGTERM is handled from the start of the call, and passed on to the handler of
          `jax.distributed`. On one host it ends a wait for a batch at once. During loading,
          compiling, validation or the building of a cache, it is acted on when that is done.
        - A second run in the folder on the same machine is refused by a lock. Across machines, on
          gs:// and on Windows there is none, and a run stops at its next save if it finds a newer
          checkpoint than its own. A bucket's folder may not hold `[`, `*` or `?`, nor any folder
          `**`.

    Several hosts:
        All make the same calls. Other weights, streams or seeds raise before the first step, as
        does a `checkpoint_dir` that they don't share. Hosts of one job that train apart, each on a
        mesh of its own devices, can't take `checkpoint_dir`. An iterable must give every host the
        same whole batches, of which the first is compared, and all stop when one host's ends. They
        ask each other at every step, so a Stream is faster.

    Failures:
        Metrics are fetched at logs, so a fault in a step is raised at the next log, and within
        1,000 steps. The model then goes back to its weights at the last log. That takes a rollback
        copy of the model and optimizer, which is kept if it is within an eighth of the device's
        free memory (512 MiB on the CPU). A larger model is left with the weights of the failed run.

    Reproducibility and compiling:
        `resident`, `steps_per_dispatch` and `donate` change no batch or key, but compile to other
        programs, so weights agree within rounding. Under the same three, logs, validation,
        checkpoints and restarts change no bit on the CPU. Nor do strict rank promotion, the
        transfer guard and Flax's tree mode. Under `jax_disable_jit`, `jax_debug_nans` or
        `jax_debug_infs`, steps run through plain `jax.jit` and donate nothing.

        Each call of `fit`, `evaluate` or `predict` traces anew, and compiles only if the lowered
        program differs from the last 32. A program is not kept if it has a host callback, over 1
        MiB of captured arrays, or from JAX 0.12 on one of over 1 KiB. Nothing that is kept refers
        to your data, model or functions. A function under your own `jax.jit` keeps its old trace.

        After each callback and before each validation, the check that `make_train_step` describes
        looks for changed values. A run with a callback lowers its programs once more at the end,
        and raises if a change went unnoticed.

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
    watching = sets, eval_batch_size, arguments.log_folder(log_dir), callback, progress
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
        job = Job(objects, stream, seed, step, schedule, placement, speed, saving, *watching)
        arguments.check_hosts(job)
        return Run(job, interrupts, held).train()
