"""The training loop: read the state from the model, take steps, write it back, run the hooks."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxdata._core.errors import listing, log
from jaxdata._core.progress import Progress
from jaxdata._device.placement import Placement
from jaxdata._train.loop.dispatch import Dispatch, Table
from jaxdata._train.loop.feed import Feed, IteratorFeed, is_out_of_memory
from jaxdata._train.loop.hooks import Event, Hook
from jaxdata._train.loop.interrupts import SIGTERM_STATUS, Interrupts
from jaxdata._train.loop.pace import Pace
from jaxdata._train.loop.schedule import Schedule
from jaxdata._train.loop.state import State, Weights
from jaxdata._train.metrics import SKIPPED, History
from jaxdata._train.step import optimizers
from jaxdata._train.step.compile import Program
from jaxdata._train.step.diagnosis import non_finite_fields, noting_host_fields
from jaxdata._train.step.step import Step

# Dispatches after which hosts look whether one had no batch. By then the answer lies ready.
_LIVE_LAG = 2
_MANY_RECOMPILES = 5


@dataclasses.dataclass
class Loop:
    """The steps of one call of `fit`."""

    objects: tuple[nnx.Module, Any]
    step: Step
    feed: Feed
    placement: Placement
    schedule: Schedule
    history: History
    seed: int
    steps_per_dispatch: int | str
    donate: bool
    progress: Progress
    interrupts: Interrupts
    pace: Pace

    def __post_init__(self) -> None:
        build = functools.partial(Dispatch, self.step, self.placement)
        self.program = Program(build, self.step.functions, self.objects, self.donate)
        self._weights = Weights(self.objects, self.placement, self.donate)
        with jax.transfer_guard("allow"):
            self._root = jax.random.key_data(jax.random.key(self.seed)).tolist()
        self._capacity = 0
        self._step_in_model: int | None = None
        #: Set only while the loop has the weights, so that it never holds a second copy.
        self._state: State

    def run(self, step: int, hooks: Sequence[Hook]) -> Event:
        """Train from `step`, and return the last pause. However this ends, the model is whole."""
        after_user_code = True
        with contextlib.closing(self.pace), contextlib.ExitStack() as at_exit:
            at_exit.callback(self._count_batches)
            at_exit.callback(lambda: self.feed.close())  # a fallback may have replaced it
            while True:
                reached, more = self._train(step, after_user_code)
                last = not more or reached == self.schedule.last
                # The first answer stands, so that saving and exiting agree.
                event = Event(reached, reached > step, last, functools.cache(self._is_terminated))
                for hook in hooks:
                    hook(event)
                if event.terminated():
                    raise SystemExit(SIGTERM_STATUS)
                if event.last or event.stopped:
                    return event
                step, after_user_code = reached, event.ran_user_code

    def _count_batches(self) -> None:
        if self._step_in_model is not None:
            optimizers.set_batches_seen(self.objects[1], self.placement, self._step_in_model)

    def _is_terminated(self) -> bool:
        return self.placement.any_host(self.interrupts.terminated)

    def _train(self, step: int, after_user_code: bool) -> tuple[int, bool]:
        """Take the steps up to the next pause. Returns the step, and whether batches are left."""
        keep = rollback_copy = self._read(step, after_user_code)
        try:
            tables: list[tuple[int, Table]] = []
            more = self._advance_or_fall_back(self.schedule.next_stop(step), tables, rollback_copy)
            fault = self._sync_metrics(step, tables)
            keep = rollback_copy if fault and rollback_copy else self._state
        except BaseException:
            keep = self._weights.after_exception(self._state, rollback_copy)
            raise
        finally:
            reached = self._state.step
            del self._state
            if keep is not None:
                self._write(keep)
        if fault:
            kept = f" The model has its weights from before step {step}." if rollback_copy else ""
            raise self._explain(*fault, kept)
        self.feed.forget()
        return reached, more

    def _read(self, step: int, after_user_code: bool) -> State | None:
        with self.interrupts.held():
            self._state, rollback_copy = self._weights.read_from_model(step, after_user_code)
        if after_user_code:
            self.program.follow(self._state.structure, self._state.leaves)
        return rollback_copy

    def _write(self, state: State) -> None:
        with self.interrupts.held():
            self._weights.write_to_model(state)
            self._step_in_model = state.step

    def _advance_or_fall_back(
        self, stop: int, tables: list[tuple[int, Table]], rollback_copy: State | None
    ) -> bool:
        """Take the steps up to `stop`, from a stream if resident data leaves them no room."""
        try:
            more = self._advance(stop, tables)
            self.pace.stop()
            return more
        except Exception as error:
            if self.feed.fallback is None or not is_out_of_memory(error):
                raise
            lost = self._weights.after_exception(self._state, None) is None
            if lost and rollback_copy is None:
                error.add_note("The data was on the device too. Pass resident=False.")
                raise
        self.feed.close()
        self.feed, self._capacity = self.feed.fallback(), 0
        self.pace.abandon()
        if lost and rollback_copy is not None:
            self.progress.advance(rollback_copy.step - self._state.step)
            leaves = self.placement.place(rollback_copy.leaves, copy=self.donate)
            self._state = rollback_copy._replace(leaves=leaves)
            tables.clear()
        return self._advance(stop, tables)

    def _advance(self, stop: int, tables: list[tuple[int, Table]]) -> bool:
        """Dispatch the steps up to `stop`, waiting for none. False if the batches ran out."""
        pace, feed, program = self.pace, self.feed, self.program
        alone = self.placement.hosts == 1
        self._capacity = self._capacity or self._choose_capacity()
        lives: list[Any] = []
        pace.start()
        while self._state.step < stop and not (alone and self.interrupts.terminated):
            count = min(stop - self._state.step, self._capacity)
            if self.steps_per_dispatch == "auto":
                count = min(count, pace.stride)
            inputs, count = self._take(count)
            if not count:
                return False
            inputs = inputs if self._capacity == 1 else [inputs]
            (step, structure, leaves), traces, began = self._state, program.traces, perf_counter()
            control = np.array([step, *self._root], np.uint32)
            static = count == self._capacity and (count == 1 or jax.default_backend() == "gpu")
            trips = None if static else np.uint32(count)
            with self.interrupts.held(), self.placement.context():
                with noting_host_fields(feed.host_fields):
                    leaves, table, live = program(leaves, control, trips, inputs, feed.resident)
                self._state = State(step + count, structure, leaves)
            tables.append((count, table))
            self.progress.advance(count)
            compiled_for = None if program.traces == traces else perf_counter() - began
            if compiled_for is not None:
                self._after_tracing()
            (rows,) = table.values()
            pace.dispatched(rows, count, count * feed.batch_size, compiled_for)
            if live is not None:
                lives.append(live)
                if len(lives) > _LIVE_LAG and not self.placement.to_host(lives[-1 - _LIVE_LAG]):
                    break
        return not self._drop_idle_steps(lives, tables)

    def _drop_idle_steps(self, lives: list[Any], tables: list[tuple[int, Table]]) -> int:
        """Uncount the steps that changed nothing as a host had no batch, and return how many."""
        idle = sum(not self.placement.to_host(live) for live in lives[-1 - _LIVE_LAG :])
        if idle:
            del tables[-idle:]
            self._state = self._state._replace(step=self._state.step - idle)
            self.progress.advance(-idle)
        return idle

    def _after_tracing(self) -> None:
        if self.program.traces == 1:  # a step gives a weakly typed variable its lasting type
            self.program.follow(self._state.structure, self._state.leaves)
        if self.program.traces == self.feed.shapes + _MANY_RECOMPILES and self.placement.is_main:
            log.warning(
                "The step keeps being compiled again, because the batches change shape or a Python "
                "value that it reads changes. Pad the batches; keep the value in an nnx.Variable."
            )

    def _take(self, count: int) -> tuple[Any, int]:
        take = functools.partial(self.feed.take, self._state.step, count, self._capacity)
        if self.donate or self.placement.hosts > 1 or not isinstance(self.feed, IteratorFeed):
            return self.pace.read(take)
        # An iterator is the user's code, which may look at the weights or replace them.
        self._write(self._state)
        try:
            return self.pace.read(take)
        finally:
            if self._weights.were_replaced():
                self._read(self._state.step, after_user_code=True)

    def _choose_capacity(self) -> int:
        if self.feed.varies:
            return 1  # the steps of one dispatch share a shape
        if isinstance(self.steps_per_dispatch, int):
            return self.steps_per_dispatch
        limit, backend = self.feed.max_steps, jax.default_backend()
        if backend == "gpu":
            return self.schedule.even_count(limit)
        if limit == 1 or backend != "cpu":
            return limit
        dispatch, leaves = self.program.function, self._state.leaves
        with self.placement.context(), noting_host_fields(self.feed.host_fields):
            return 1 if dispatch.has_convolution(leaves, self.feed.batch_shapes) else limit

    def _sync_metrics(
        self, step: int, tables: list[tuple[int, Table]]
    ) -> tuple[int, float | None] | None:
        """Add the metrics to the history. Returns the first step that went wrong, and its loss."""
        self.pace.stop()
        for count, table in tables:
            ((names, array),) = table.items()
            rows = self.placement.to_host(array)[:count]
            if "loss" in names and not (sound := np.isfinite(rows[:, 0])).all():
                if SKIPPED in names:
                    sound |= rows[:, names.index(SKIPPED)] > 0
                if not sound.all():
                    first = int(sound.argmin())
                    return step + first, rows[first, 0]
            self.history.add(names, rows)
            step += count
        return None if self._weights.is_finite(self._state) else (step - 1, None)

    def _explain(self, step: int, loss: float | None, kept: str) -> Exception:
        if loss is None:
            return FloatingPointError(
                f"A parameter is no longer finite after step {step}. Look for a gradient that is "
                f"undefined, such as that of sqrt at 0, or lower the learning rate.{kept}"
            )
        advice = "Lower the learning rate, clip the gradients, or scale the inputs."
        if self.placement.hosts > 1:  # no host has the whole batch to look into
            advice += " Check too that every label is within the model's classes."
        else:
            batch = self.feed.batch_at(step)
            with jax.transfer_guard("allow"):
                key = jax.random.fold_in(jax.random.key(self.seed), step)
            if fault := self.step.label_fault(self.objects, batch, key):
                return ValueError(f"At step {step}: {fault}{kept}")
            if fields := non_finite_fields(batch):
                advice = f"In that batch {listing(fields)} holds NaN or infinity; fill or drop it."
        return FloatingPointError(f"The loss is {loss} at step {step}. {advice}{kept}")
