"""The steps between two pauses: take the weights from the model, train them, and put them back."""

import dataclasses
import functools
import math
import sys
from typing import Any

import jax
import numpy as np

from jaxdata._core.errors import advise
from jaxdata._core.progress import Progress
from jaxdata._train.job import Job
from jaxdata._train.loop.dispatch import Dispatch, Table
from jaxdata._train.loop.faults import explain, is_out_of_memory
from jaxdata._train.loop.feed import Iterated, Resident, Streamed, open_feed
from jaxdata._train.loop.interrupts import Interrupts
from jaxdata._train.loop.pace import Pace
from jaxdata._train.loop.weights import Weights
from jaxdata._train.metrics import SKIPPED, History
from jaxdata._train.step.compile import Program
from jaxdata._train.step.step import Step

# More than a stream has length buckets, each of which compiles once.
_MANY_COMPILES = 20


@dataclasses.dataclass
class Loop:
    """Dispatches steps to the devices. However a call ends, the model is whole afterwards."""

    job: Job
    history: History
    pace: Pace
    progress: Progress
    interrupts: Interrupts
    #: For each phase that the run will enter, the step that aligns its classes. An iterable's
    #: phase is None.
    steps: dict[Any, Step]

    def __post_init__(self) -> None:
        job = self.job
        self._weights = Weights(job)
        #: The step at which the model and the history are fit to be saved after an error, or 0.
        self.finished = 0
        #: The metrics of the dispatches since the last pause, each with its count of steps.
        self._tables: list[tuple[int, Table]] = []
        # Several hosts learn of each other's signals only at a pause, and of their errors never.
        self._alone = job.placement.hosts == 1
        with jax.transfer_guard("allow"):
            self._root = jax.random.key_data(jax.random.key(job.seed)).tolist()
        self._feed: Any = Iterated(job.stream, job.placement) if None in self.steps else None
        #: The first step that the feed does not give.
        self._end = sys.maxsize if self._feed else 0
        self._build_program(next(iter(self.steps.values())))

    def _build_program(self, step: Step) -> None:
        self.job = job = self.job._replace(step=step)
        build = functools.partial(Dispatch, step, job.placement)
        self.program = Program(build, step, job.speed.donate)

    def _begin_phase(self, step: int) -> bool:
        """Open the feed of a step's phase. Returns whether that needs a new program."""
        job = self.job
        self._close_feed()
        self._phase, self._end = job.stream._phase_at(step)
        self._feed = open_feed(self._phase, job.placement, job.speed.resident)
        if renumbers := job.step.align.ids or self.steps[self._phase].align.ids:
            self._build_program(self.steps[self._phase])
        return bool(renumbers)

    def close(self) -> None:
        """Free the feed's threads, and leave the optimizer knowing the step to carry on from."""
        self._close_feed()
        self._weights.count_batches()

    def _close_feed(self) -> None:
        if self._feed:
            self._feed.close()

    def train(self, first: int, afresh: bool) -> tuple[int, bool]:
        """Take the steps up to the next pause. Returns the step, and whether the batches ran out.

        `afresh` says that users' code has had the model since the last call.
        """
        if first >= self._end:
            afresh |= self._begin_phase(first)
        try:
            return self._train(first, afresh)
        except Exception as error:
            if not isinstance(self._feed, Resident) or not is_out_of_memory(error):
                raise
            if self.job.speed.resident is True or self._weights.step_in_model != first:
                error.add_note("The data was on the device too. Pass resident=False.")
                raise
        advise(
            "The device ran out of memory with the data on it, so the batches are streamed "
            "instead. Pass resident=False to stream from the start."
        )
        self._close_feed()
        self._feed = Streamed(self._phase, self.job.placement)
        return self._train(first, afresh=True)

    def _train(self, first: int, afresh: bool) -> tuple[int, bool]:
        weights = self._weights
        self._feed.forget()
        self._tables.clear()
        rollback, go_back = self._take_weights(first, afresh), True
        try:
            ran_out = self._advance(min(self.job.schedule.next_stop(first), self._end))
            fault = self._add_metrics(first)
            go_back = bool(fault)
        except BaseException as error:
            lost = not weights.survived() or is_out_of_memory(error)
            # With several hosts a check could wait for ever on one that has not failed.
            go_back = lost or (self._alone and bool(self._add_metrics(first)))
            raise
        finally:
            with self.interrupts.deferred():
                weights.put_back(rollback if go_back else None)
                self.finished = weights.step if self._alone and (rollback or not go_back) else 0
        if fault:
            kept = f" The model has its weights from before step {first}." if rollback else ""
            raise explain(self.job, self._feed, kept, *fault)
        return weights.step, ran_out

    def _take_weights(self, step: int, afresh: bool) -> Any:
        with self.interrupts.deferred():
            rollback = self._weights.take(step, afresh)
        if afresh:
            self._follow_weights()
        return rollback

    def _follow_weights(self) -> None:
        self.program.follow(self._weights.variables.structure, self._weights.leaves)

    def _advance(self, stop: int) -> bool:
        """Dispatch the steps up to `stop`. Returns whether the batches ran out."""
        weights, feed = self._weights, self._feed
        feed.capacity = feed.capacity or self._choose_capacity()
        coming = None
        with self.pace.running():
            while weights.step < stop and not (self._alone and self.interrupts.terminated):
                inputs, count = coming or self._read(weights.step, stop)
                if not count:
                    return True
                # Never past a pause, which must not wait for a batch that it doesn't need.
                sends_ahead = isinstance(feed, Streamed) and weights.step + count < stop
                try:
                    # On a GPU a transfer queues behind the steps that were dispatched before it.
                    coming = self._read(weights.step + count, stop) if sends_ahead else None
                finally:
                    self._dispatch(inputs, count)
        return False

    def _read(self, step: int, stop: int) -> tuple[Any, int]:
        """The inputs of the dispatch that begins at `step`, and its count of steps."""
        weights, count = self._weights, min(stop - step, self._feed.capacity)
        if self.job.speed.steps_per_dispatch == "auto":
            count = min(count, self.pace.steps_per_dispatch)
        # An iterator is the user's code, which may look at the weights or replace them.
        sees_model = isinstance(self._feed, Iterated) and not self.job.speed.donate
        if sees_model:
            weights.show()
        self.interrupts.may_exit = self._alone  # the batch may never come
        try:
            inputs = self.pace.read(self._feed.take, step, count)
        finally:
            self.interrupts.may_exit = False
        if sees_model and weights.were_replaced():
            self._take_weights(weights.step, afresh=True)
        return inputs

    def _dispatch(self, inputs: Any, count: int) -> None:
        weights, feed, program = self._weights, self._feed, self.program
        traces = program.traces
        control = np.array([weights.step, *self._root], np.uint32)
        static = count == feed.capacity and jax.default_backend() == "gpu"
        trips = None if static else np.uint32(count)
        with self.interrupts.deferred(), self.job.placement.context():
            weights.leaves, table = program(weights.leaves, control, trips, inputs, feed.resident)
            weights.step += count
            self._tables.append((count, table))
        self.progress.advance(count)
        (rows,) = table.values()
        if program.traces == traces:
            self.pace.dispatched(rows, count, count * feed.batch_size)
            return
        self.pace.compiled(rows)
        if program.traces == 1:  # a step gives a weakly typed variable its lasting type
            self._follow_weights()
        if program.traces == _MANY_COMPILES * len(self.steps):
            advise(
                "The step keeps being compiled again, because the batches change shape or a Python "
                "value that it reads changes. Pad the batches; keep the value in an nnx.Variable."
            )

    def _choose_capacity(self) -> int:
        """How many steps a dispatch can hold."""
        job, limit, backend = self.job, self._feed.max_steps, jax.default_backend()
        if job.speed.steps_per_dispatch != "auto":
            return job.speed.steps_per_dispatch
        if backend == "gpu":
            return job.schedule.even_count(limit)
        if limit == 1 or backend != "cpu":
            return limit
        batch = job.placement.put_batch(self._feed.batch_at(self._weights.step))
        with job.placement.context():
            convolves = self.program.function.has_convolution(self._weights.leaves, batch)
        return 1 if convolves else limit

    def _add_metrics(self, step: int) -> tuple | None:
        """Add the metrics to the history, or return the first step that went wrong and its loss."""
        steps = [
            dict(zip(names, row, strict=True))
            for count, table in self._tables
            for names, array in table.items()
            for row in np.atleast_2d(self.job.placement.to_host(array))[:count].tolist()
        ]
        for at, metrics in enumerate(steps, step):
            if not math.isfinite(metrics.get("loss", 0)) and not metrics.get(SKIPPED):
                return at, metrics["loss"]
        if not self._weights.are_finite():
            return (self._weights.step - 1,)
        self._tables.clear()
        for metrics in steps:
            self.history.add(metrics)
        return None
