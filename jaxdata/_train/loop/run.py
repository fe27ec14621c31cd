"""One call of `fit`: resuming, and what is done at each pause of the loop.

At a pause the model and the optimizer hold the current weights. In this order, a run makes the
history entry, validates, writes the logs, calls back and saves.
"""

import collections
import contextlib
from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx

from jaxdata._core.errors import advise
from jaxdata._core.progress import Progress
from jaxdata._core.stream.stream import Stream
from jaxdata._train import classes
from jaxdata._train.arguments import check_phase
from jaxdata._train.checkpoints.resume import Checkpoints
from jaxdata._train.evaluation.validation import Validation
from jaxdata._train.job import Job
from jaxdata._train.loop.interrupts import SIGTERM_STATUS, Interrupts
from jaxdata._train.loop.logs import Logs
from jaxdata._train.loop.loop import Loop
from jaxdata._train.loop.pace import Pace
from jaxdata._train.loop.position import check_position
from jaxdata._train.loop.schedule import is_due
from jaxdata._train.metrics import Entry, History
from jaxdata._train.result import Result
from jaxdata._train.step import ema, optimizers

_INPUT_BOUND_FRACTION, _INPUT_BOUND_SECONDS = 0.25, 1.0


def _phases_ahead(job: Job) -> list:
    """The phases that the run will enter, once they are checked. An iterable has one: None."""
    if not isinstance(job.stream, Stream):
        return [None]
    first, last = optimizers.batches_seen(job.objects[1]), job.schedule.last or 0
    later = (phase for phase in job.stream._phases if first < phase.start < last)
    phases = [job.stream._phase_at(first)[0], *later]
    for phase in phases:
        check_phase(job, phase.plan)
    return phases


class Run:
    """Resumes a job and trains it. What it opens stays open until `held` closes."""

    def __init__(self, job: Job, interrupts: Interrupts, held: contextlib.ExitStack) -> None:
        self._job, self._interrupts, self._held = job, interrupts, held
        model, optimizer = job.objects
        # A custom step may train parameters with optimizers of its own.
        trained = nnx.Any(optimizer.wrt, nnx.Param) if job.step.custom else optimizer.wrt
        ema.attach(model, optimizer, job.step.ema and trained)
        self._checkpoints = job.saving and Checkpoints(job, job.saving, held)
        self._resumed = self._checkpoints.resume() if self._checkpoints else {}
        self._history, self._pace = History(self._resumed), Pace()
        self._steps = {
            phase: classes.adopt(job.objects, phase or job.stream, job.step)
            for phase in _phases_ahead(job)
        }
        self._fields = {
            name for step in self._steps.values() for name in getattr(step.align, "spec", ())
        }
        self._validation = Validation(job)
        self._logs: Logs | None = None
        self._said: set[str] = set()

    def train(self) -> Result:
        """Take the steps that are left."""
        job, history = self._job, self._history
        model, optimizer = job.objects
        step, goal = optimizers.batches_seen(optimizer), job.schedule.last
        self._has_work = has_work = goal is None or step < goal
        reports = has_work and job.placement.is_main
        if has_work and isinstance(job.stream, Stream):
            check_position(job.stream, optimizer, step)
        if reports and job.log_dir:
            self._logs = Logs(job.log_dir, step, history, self._pace, optimizer, self._held)
        shown = reports and job.progress
        self._bar = Progress("fit", goal, "steps", done=step, enabled=shown, keep=True)
        with self._bar:
            if has_work:
                step = self._loop(step)
            else:
                self._say_once(
                    "finished",
                    f"Nothing was trained: the {'checkpoint' if self._resumed else 'optimizer'} is "
                    f"at step {step} and the run is to stop at step {goal}. steps and epochs count "
                    "from the very start; raise them to train further.",
                )
                self._record(step, trained=False, last=True)
        if self._checkpoints:
            self._checkpoints.wait()
        self._save(step, due=False)  # SIGTERM may have come during the last save
        rates = self._pace.examples_per_second, self._pace.input_wait
        averaged = ema.averaged_model(model, optimizer)
        return Result(history.entries, step, optimizer, *rates, averaged, tuple(job.validation))

    def _loop(self, first: int) -> int:
        """Train from pause to pause, and return the step reached."""
        job, pace, callback = self._job, self._pace, self._job.callback
        loop = Loop(job, self._history, pace, self._bar, self._interrupts, self._steps)
        self._held.callback(loop.close)
        self._held.callback(self._save_finished, loop)
        step, goal, ends = first, job.schedule.last, False
        while not ends:
            began = step
            step, ran_out = loop.train(began, afresh=began == first or callback is not None)
            programs = [loop.program, *self._validation.programs] if callback else []
            last = ran_out or step == goal
            entry = self._record(step, step > began, last)
            # Before the last callback, whose changes no step would have seen.
            missed = last and any(program.missed_a_change() for program in programs)
            ends = self._call_back(entry) or last
            if ends and not last:
                missed = any(program.missed_a_change() for program in programs)
                self._record(step, trained=False, last=True)
            self._save(step, ends or is_due(step, job.schedule.save))
            self._advise_of_unused_data(step)
        if missed:
            raise ValueError(
                "A Python value that the step or the validation reads changed during the run, and "
                "fit went on with the old value. Keep the value in an nnx.Variable of the model, "
                "set that in the callback, and train again."
            )
        if ran_out and (goal or step == first):
            of_goal = f" of {goal}" if goal else ""
            self._say_once(
                "ran out",
                f"The batches ran out at step {step}{of_goal}. Dataset.stream gives endless ones.",
            )
        if pace.input_wait >= _INPUT_BOUND_FRACTION and pace.waited >= _INPUT_BOUND_SECONDS:
            self._say_once(
                "input",
                "The input is the bottleneck: the device waited for data "
                f"{pace.input_wait:.0%} of the time. Decode once with Dataset.cache, move a "
                "slow transform into preprocess=, or give the stream processes= if it runs your "
                "Python code. `jaxdata bench` times reading and decoding.",
            )
        return step

    def _save_finished(self, loop: Loop) -> None:
        """However the run ends, begin a checkpoint of the steps that are in none."""
        if self._checkpoints and loop.finished:
            self._checkpoints.save_if(True, loop.finished, self._history, self._validation.names)

    def _record(self, step: int, trained: bool, last: bool) -> Entry | None:
        """Make the history entry if one is due, and validate, log and show it.

        The run's `last` pause closes the history with the steps that are in no entry, and
        validates the latest entry if this call has not done so.
        """
        history, schedule, entry = self._history, self._job.schedule, None
        try:
            if not classes.has_named_labels(
                classes.class_names(self._job.objects[0]), self._fields
            ):
                history.check_labels(last)
        except ValueError:
            self._checkpoints = None  # no run should carry on from steps that lacked a class
            raise
        validates = trained and is_due(step, schedule.validate)
        if validates or (trained and is_due(step, schedule.log)):
            entry = history.close_window(step)
        elif last and (trained or history.window):
            history.freeze()
            entry = history.close_window(step)
        latest = history.latest
        if not latest:
            return None
        if validates:
            self._validation.add_scores(latest, self._has_work)
        elif last and self._validation.step != latest["step"]:
            history.freeze()
            self._validation.add_scores(latest, self._has_work)
        if self._logs:
            self._logs.write(latest)
        # Each metric's latest value: only some entries have the validation's.
        shown = collections.ChainMap(*history.entries[:-200:-1])
        self._bar.advance(0, ", ".join(f"{k} {x:.4g}" for k, x in shown.items() if k != "step"))
        return entry

    def _call_back(self, entry: Entry | None) -> bool:
        """Give the callback a new entry. Returns whether it said to stop, on any host."""
        callback = self._job.callback
        if not entry or not callback:
            return False
        answer = callback(entry["step"], dict(entry))
        if isinstance(answer, Mapping):
            self._history.extend_latest(answer)
            if self._logs:
                self._logs.write(entry)
        stop = isinstance(answer, bool | np.bool_ | jax.Array) and bool(answer)
        return self._job.placement.any_host(stop)

    def _save(self, step: int, due: bool) -> None:
        """Begin a checkpoint if one is due. After SIGTERM, finish one and exit."""
        if self._checkpoints:
            terminated = self._job.placement.any_host(self._interrupts.terminated)
            self._checkpoints.save_if(
                due or terminated, step, self._history, self._validation.names
            )
            if terminated:
                self._checkpoints.wait()
                raise SystemExit(SIGTERM_STATUS)

    def _advise_of_unused_data(self, step: int) -> None:
        history = self._history
        if history.unlabelled:
            self._say_once(
                "unlabelled",
                f"Up to step {step}, {history.unlabelled:,} of "
                f"{history.rows + history.unlabelled:,} rows were left out of training: they have "
                "label -1, which means unlabelled, or the loss masks them. If -1 is a class, "
                "number the classes from 0.",
            )
        if history.skipped:
            self._say_once(
                "skipped",
                f"Up to step {step}, the optimizer skipped {history.skipped:,} update(s) for "
                "their gradients. Skipped steps are left out of the history.",
            )

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said and self._job.placement.is_main:
            self._said.add(topic)
            advise(message)
