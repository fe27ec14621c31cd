"""What a run does between steps: log, validate, write logs, call back, save and warn.

While a hook runs, the model and the optimizer hold the current weights.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdata._core.progress import Progress
from jaxdata._device.placement import Placement
from jaxdata._train.checkpoints.run import Checkpoints
from jaxdata._train.evaluation.validation import Validation
from jaxdata._train.loop.schedule import Schedule, is_due
from jaxdata._train.metrics import Entry, History
from jaxdata._train.step.compile import Program


@dataclasses.dataclass
class Event:
    """A pause in training. Each hook sees what those before it have set."""

    step: int
    #: Whether steps were taken since the pause before.
    trained: bool
    #: Whether the steps or the batches have run out.
    last: bool
    #: Whether SIGTERM has come to any host.
    terminated: Callable[[], bool] = lambda: False
    #: The history entry made now, if any.
    entry: Entry | None = None
    #: Whether users' code ran, and whether it asked to stop.
    ran_user_code: bool = False
    stopped: bool = False


Hook = Callable[[Event], None]


def log(history: History, schedule: Schedule, event: Event) -> None:
    """Make a history entry, if one is due or the run ends with steps that are in none."""
    due = is_due(event.step, schedule.log) or is_due(event.step, schedule.validate)
    if due and event.trained:
        event.entry = history.close_window(event.step)
    elif event.last and (event.trained or history.window):
        history.freeze()
        event.entry = history.close_window(event.step)


def validate(history: History, schedule: Schedule, validation: Validation, event: Event) -> None:
    """Add the validation scores to the entry when they are due, and to the run's last one."""
    if event.entry is not None and is_due(event.step, schedule.validate):
        entry = event.entry
    elif event.last and history.entries:
        entry = history.entries[-1]
        if entry.keys() >= set(validation.names):
            return
        history.freeze()
    else:
        return
    if clash := [name for name in validation.names if name in entry and name[:4] != "val_"]:
        raise ValueError(f"Training has a metric {clash[0]!r} too. Rename that validation set.")
    entry.update(validation())


def show_progress(history: History, progress: Progress, event: Event) -> None:
    """Put each metric's latest value beside the progress bar."""
    latest = {k: v for entry in history.entries[-200:] for k, v in entry.items() if k != "step"}
    progress.advance(0, ", ".join(f"{name} {value:.4g}" for name, value in latest.items()))


@dataclasses.dataclass
class CallBack:
    """Gives the user's callback each entry, and at the end looks for changes that were missed."""

    callback: Callable[[int, Entry], Any]
    placement: Placement
    programs: list[Program]
    missed_a_change: bool = False

    def __call__(self, event: Event) -> None:
        if event.last:  # before the last call, whose changes no step would have seen
            self._check()
        if event.entry is not None:
            event.ran_user_code = True
            answer = self.callback(event.step, dict(event.entry))
            stop = isinstance(answer, bool | np.bool_ | jax.Array) and bool(answer)
            event.stopped = self.placement.any_host(stop) and not event.last
        if event.stopped:
            self._check()

    def _check(self) -> None:
        self.missed_a_change = any(program.missed_a_change() for program in self.programs)


def save(
    history: History,
    schedule: Schedule,
    checkpoints: Checkpoints,
    validated: list[str],
    event: Event,
) -> None:
    """Begin a checkpoint when one is due or the best so far; finish one if the run is to end."""
    latest = history.entries[-1] if history.entries else {}
    scored_now = event.entry is not None or (event.last and latest.get("step") == event.step)
    is_best = scored_now and checkpoints.best.offer(latest, validated)
    ends = event.terminated() or event.last or event.stopped
    if is_best or ends or is_due(event.step, schedule.save):
        checkpoints.save(event.step, history.to_json() | {"step": event.step}, is_best)
    checkpoints.settle(wait=ends)


@dataclasses.dataclass
class WarnOfUnusedData:
    """Says once, as soon as it is known, that rows or whole batches were not learnt from."""

    history: History
    said_unlabelled: bool = False
    said_skipped: bool = False

    def __call__(self, event: Event) -> None:
        history = self.history
        if history.unlabelled and not self.said_unlabelled:
            self.said_unlabelled = True
            warnings.warn(
                f"Up to step {event.step}, {history.unlabelled:,} of "
                f"{history.rows + history.unlabelled:,} rows were left out of training: they have "
                "label -1, which means unlabelled, or the loss masks them. If -1 is a class, "
                "number the classes from 0.",
                stacklevel=4,
            )
        if history.skipped and not self.said_skipped:
            self.said_skipped = True
            warnings.warn(
                f"Up to step {event.step}, the optimizer skipped {history.skipped:,} update(s) for "
                "their gradients. Skipped steps are left out of the history.",
                stacklevel=4,
            )
