"""The training loop proper: dispatch steps, and stop to look at them when the schedule says so."""

import dataclasses
import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn

import jax
import numpy as np
from flax import nnx

from jaxdata._core.errors import listing, log
from jaxdata._core.progress import Progress
from jaxdata._device.placement import Placement
from jaxdata._train import modes
from jaxdata._train.compile import Dispatch, OneStep, Program, Table
from jaxdata._train.diagnosis import label_fault, non_finite_fields, noting_host_fields
from jaxdata._train.evaluate import Scorer
from jaxdata._train.feed import Feed, IteratorFeed
from jaxdata._train.interrupts import Interrupts
from jaxdata._train.metrics import Entry, History
from jaxdata._train.pace import Pace
from jaxdata._train.schedule import Schedule, is_due
from jaxdata._train.state import Weights
from jaxdata._train.step import Step, per_example

_AUTO_CAPACITY = 32
_SIGTERM_STATUS = 143
_MANY_RECOMPILES = 5


@dataclasses.dataclass
class Run:
    """One call of `fit`, from `step` to the schedule's last."""

    model: nnx.Module
    optimizer: Any
    plain: Step
    feed: Feed
    placement: Placement
    schedule: Schedule
    history: History
    step: int
    seed: int
    scorer: Scorer | None
    callback: Callable[[int, Entry], Any] | None
    save: Callable[[int, dict[str, Any]], None] | None
    steps_per_dispatch: int | str
    donate: bool
    progress: Progress

    def __post_init__(self) -> None:
        self.pace = Pace()
        #: Whether the callback ended the run.
        self.stopped = False
        self._weights = Weights(self.model, self.optimizer, self.placement, self.donate)
        self._interrupts = Interrupts(catch_sigterm=self.save is not None)
        self._root = np.asarray(jax.random.key_data(jax.random.key(self.seed))).tolist()
        self._pending: list[tuple[int, Table]] = []
        self._good = self.step, self._weights.spare()
        self._first = self._saved = self.step
        #: Whether the model holds the latest weights, as it does while users' code runs.
        self._model_is_current = False
        self._program: Program | None = None
        self._capacity = self._recompiles = 0

    def run(self) -> None:
        """Train. However this ends, the model is whole afterwards."""
        with self._interrupts, self.progress:
            try:
                self._train()
            finally:
                with self._interrupts.held():
                    if not self._model_is_current and self._weights.are_worth_showing():
                        self._show()
                    self.pace.close()

    def _train(self) -> None:
        last = self.schedule.last
        while True:
            more = self._advance(self.schedule.next_stop(self.step))
            self._sync_metrics()
            ending = not more or self.step == last
            visited = self._report(ending)
            if self.placement.any_host(self._interrupts.terminated):
                self._checkpoint(self.history.to_json())
                raise SystemExit(_SIGTERM_STATUS)
            if ending or self.stopped:
                return
            if is_due(self.step, self.schedule.save):
                self._checkpoint(self.history.to_json())
            self._reclaim(visited)
            self._good = self.step, self._weights.spare()
            if visited:
                self._choose_program()  # the callback may have changed a flag or a number

    def _advance(self, stop: int) -> bool:
        """Dispatch the steps up to `stop`, waiting for none. False if the batches ran out."""
        pace, feed, weights = self.pace, self.feed, self._weights
        alone = self.placement.hosts == 1
        self._capacity = self._capacity or self._choose_capacity()
        pace.start()
        while self.step < stop and not (alone and self._interrupts.terminated):
            count = min(stop - self.step, self._capacity)
            if self.steps_per_dispatch == "auto":
                count = min(count, pace.stride)
            inputs = self._take(count)
            if inputs is None:
                return False
            before, began = self._program, perf_counter()
            program = before or self._choose_program()
            known = program.traces
            control = np.array([self.step, count, *self._root], np.uint32)
            with self._interrupts.held(), self.placement.context(), noting_host_fields(feed.left):
                weights.leaves, table = program.run(weights.leaves, control, inputs, feed.resident)
                self._pending.append((count, table))
                self.step += count
            untimed = before is None or program.traces != known
            if untimed and before is not None:
                self._count_recompile()
            (lines,) = table.values()
            examples = count * feed.batch_size
            pace.dispatched(lines, count, examples, perf_counter() - began if untimed else None)
            self.progress.advance(count)
        return True

    def _count_recompile(self) -> None:
        self._recompiles += 1
        if self._recompiles == _MANY_RECOMPILES and self.placement.is_main:
            log.warning(
                "The step keeps being compiled again, because the batches change shape or a Python "
                "value that it reads changes. Pad the batches; keep the value in an nnx.Variable."
            )

    def _take(self, count: int) -> Any:
        take = functools.partial(self.feed.take, self.step, count, self._capacity)
        if self.donate or self.placement.hosts > 1 or not isinstance(self.feed, IteratorFeed):
            return self.pace.read(take)
        # An iterator is the user's code, which may look at the weights or replace them.
        with self._interrupts.held():
            self._show()
        inputs = self.pace.read(take)
        self._model_is_current = self._weights.were_replaced()
        if self._model_is_current:
            self._reclaim(visited=True)
            self._choose_program()
        return inputs

    def _show(self) -> None:
        self._weights.show()
        self._model_is_current = True

    def _reclaim(self, visited: bool) -> None:
        with self._interrupts.held():
            self._weights.reclaim(visited)
            self._model_is_current = False

    def _choose_capacity(self) -> int:
        if isinstance(self.steps_per_dispatch, int):
            return self.steps_per_dispatch
        if self.feed.resident is None:
            return 1  # so that reading the next batch overlaps this step
        if jax.default_backend() != "cpu":
            return _AUTO_CAPACITY
        # XLA's CPU backend runs convolution gradients many times slower inside a loop.
        sharding = None if self.placement.mesh is None else self.placement.batch_sharding()
        batch = {
            name: jax.ShapeDtypeStruct(
                (self.feed.batch_size, *column.shape[1:]), column.dtype, sharding=sharding
            )
            for name, column in self.feed.resident.items()
        }
        one = OneStep(self.plain, self._weights.structure)
        with self.placement.context(), noting_host_fields(self.feed.left):
            return 1 if one.has_convolution(self._weights.leaves, batch) else _AUTO_CAPACITY

    def _choose_program(self) -> Program:
        placement, weights = self.placement, self._weights
        shardings = None
        if placement.mesh is not None:
            shardings = tuple(placement.sharding_of(leaf) for leaf in weights.leaves)
        one = OneStep(self.plain, weights.structure)
        dispatch = Dispatch(one, self._capacity, shardings, placement.batch_sharding())
        self._program = Program.of(dispatch, self.donate)
        return self._program

    def _sync_metrics(self) -> None:
        """Fetch the metrics of the steps so far, and put the weights, if sound, in the model."""
        self.pace.stop()
        pending, self._pending = self._pending, []
        step = self.step - sum(count for count, _ in pending)
        for count, table in pending:
            ((names, array),) = table.items()
            lines = self.placement.to_host(array)[:count]
            if "loss" in names and not (finite := np.isfinite(lines[:, 0])).all():
                first = int(finite.argmin())
                self._fail(step + first, lines[first, 0])
            self.history.add(names, lines)
            step += count
        if not self._weights.are_finite():
            self._fail(self.step - 1, None)
        self.feed.forget()
        with self._interrupts.held():
            self._show()

    def _fail(self, step: int, loss: float | None) -> NoReturn:
        good_step, good = self._good
        with self._interrupts.held():
            self._weights.show(good)
            self._model_is_current = True
        kept = "" if good is None else f" The model has its weights from before step {good_step}."
        if loss is None:
            raise FloatingPointError(
                f"A parameter is no longer finite after step {step}. Look for a gradient that is "
                f"undefined, such as that of sqrt at 0, or lower the learning rate.{kept}"
            )
        batch = self.feed.batch_at(step)
        if self.placement.hosts == 1 and (fault := self._label_fault(step, batch)):
            raise ValueError(f"At step {step}: {fault}{kept}")
        advice = "Lower the learning rate, clip the gradients, or scale the inputs."
        if self.placement.hosts > 1:  # no host has the whole batch to look into
            advice += " Check too that every label is within the model's classes."
        elif fields := non_finite_fields(batch):
            advice = f"In that batch {listing(fields)} holds NaN or infinity; fill or drop it."
        raise FloatingPointError(f"The loss is {loss} at step {step}. {advice}{kept}")

    def _label_fault(self, step: int, batch: Any) -> str | None:
        model, optimizer = nnx.clone((self.model, self.optimizer))
        modes.for_training(model, optimizer)
        plain, key = self.plain, jax.random.fold_in(jax.random.key(self.seed), step)

        def score(prepared: Any) -> None:
            if (lowest := np.min(np.asarray(prepared.get("_weight", 0)))) < 0:
                raise ValueError(f"'_weight' holds {lowest:g}, but weights must not be negative.")
            if plain.custom is None:
                per_example(plain.loss, model, prepared, key)
            else:
                plain.custom(model, optimizer, prepared, key)

        return label_fault(batch, lambda batch: plain.prepare(batch, key)[0], score)

    def _report(self, ending: bool) -> bool:
        """Log, validate and call back as due; save if this is the end. True if users' code ran."""
        step, schedule, history = self.step, self.schedule, self.history
        validating = self.scorer is not None and is_due(step, schedule.validate)
        due = validating or is_due(step, schedule.log)
        logged = bool(history.entries) and history.entries[-1]["step"] == step
        if logged or step == self._first or not (due or ending):
            if ending:
                self.conclude()
            return False
        # What only the end adds stays out of the checkpoint, so that a longer run started from it
        # has the history of one that never paused.
        progress = history.to_json() if ending and not due else None
        entry = history.close_window(step)
        if validating:
            self._validate(entry)
        if ending:
            progress = progress or history.to_json()
            self.conclude()
        if self.callback is not None:
            answer = self.callback(step, dict(entry))
            stop = isinstance(answer, bool | np.bool_ | jax.Array) and bool(answer)
            self.stopped = self.placement.any_host(stop) and not ending
        if self.stopped:
            progress = history.to_json()
            self.conclude()
        self._note()
        if progress is not None:
            self._checkpoint(progress)
        return self.callback is not None

    def conclude(self) -> None:
        """Make sure that the history ends with this step, validated."""
        entries = self.history.entries
        if self.history.has_open_window:
            self.history.close_window(self.step)
        if entries and not any(name.startswith("val_") for name in entries[-1]):
            self._validate(entries[-1])

    def _validate(self, entry: Entry) -> None:
        if self.scorer is not None:
            entry.update({f"val_{k}": v for k, v in self.scorer.means(self.model)[0].items()})

    def _note(self) -> None:
        latest = {k: v for entry in self.history.entries[-200:] for k, v in entry.items()}
        note = ", ".join(f"{name} {value:.4g}" for name, value in latest.items() if name != "step")
        self.progress.advance(0, note)

    def _checkpoint(self, progress: dict[str, Any]) -> None:
        if self.save is not None and self._saved != self.step:
            self.save(self.step, progress)
            self._saved = self.step
