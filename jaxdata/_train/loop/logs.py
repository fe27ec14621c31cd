"""`log_dir=`: the history as it grows, as JSON Lines and as TensorBoard events."""

import contextlib
import json
import math
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxdata._core.errors import advise
from jaxdata._train.loop.pace import Pace
from jaxdata._train.metrics import ITEMS, Entry, History
from jaxdata._train.step import optimizers


class Logs:
    """Writes each history entry, with the speed since the one before, until `held` closes.

    What an earlier run logged past the step that this one starts from is set aside.
    """

    def __init__(
        self,
        folder: Path,
        first: int,
        history: History,
        pace: Pace,
        optimizer: nnx.Optimizer,
        held: contextlib.ExitStack,
    ) -> None:
        # These two modules of TensorBoard import no TensorFlow; its `EventFileWriter` does.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._pace, self._optimizer, self._event = pace, optimizer, Event
        self._path, self._history = folder / "history.jsonl", history
        self._clock = np.array([0, 0, 0, 0, 0, first])
        folder.mkdir(parents=True, exist_ok=True)
        # The entry that ended a shorter run is not part of this run's history.
        kept = history.latest.get("step", first)
        self._set_aside(kept)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.jaxdata"
        self._events = RecordWriter(held.enter_context(folder.joinpath(name).open("wb")))
        self._emit(file_version="brain.Event:2")
        # Its readers ignore a folder's first START, and drop the steps from any later one on.
        for _ in range(2):
            self._emit(step=kept + 1, session_log={"status": "START"})
        #: The latest line.
        self._line = history.latest

    def _set_aside(self, kept: int) -> None:
        """Move the lines past a step to replaced.jsonl."""
        size = 0
        with open(self._path, "ab+") as file:
            file.seek(0)
            for line in file:
                whole = re.fullmatch(rb'\{"step": (\d+).*\}\s+', line)  # unless a run was killed
                if not whole or int(whole[1]) > kept:
                    break
                size += len(line)
            file.seek(size)
            if dropped := file.read():
                with open(self._path.with_name("replaced.jsonl"), "ab") as replaced:
                    replaced.write(dropped.rstrip() + b"\n")
                file.truncate(size)
        if dropped and not kept:
            advise(
                f"{self._path} was of an earlier run, and this one starts at step 0. Its lines "
                "are now in replaced.jsonl. To compare runs, give each its own log_dir."
            )

    def write(self, entry: Entry) -> None:
        """Log the history's latest entry, or what it has gained since it was logged."""
        if entry["step"] != self._line.get("step"):
            extras = self._speed(entry) | optimizers.learning_rate(self._optimizer)
            self._line = entry | extras | entry
            self._append(self._line)
        elif gained := {name: entry[name] for name in entry if name not in self._line}:
            # A run that has stopped is validated afterwards.
            os.truncate(self._path, self._line_start)
            self._line |= gained
            self._append(gained)

    def _speed(self, entry: Entry) -> Entry:
        pace, rows = self._pace, self._history.rows
        now = np.array([pace.examples, pace.seconds, pace.waited, pace.steps, rows, entry["step"]])
        (examples, seconds, waited, timed, items, steps), self._clock = now - self._clock, now
        if not examples or not seconds:  # the steps that compile are not timed
            return {}
        speed = {"examples_per_second": examples / seconds, "input_wait": waited / seconds}
        if ITEMS in entry:
            speed["items_per_second"] = items / steps * timed / seconds
        return speed

    def _append(self, scalars: Entry) -> None:
        """Add the latest line to the file, and these of its values to the events."""
        strict = {name: x if math.isfinite(x) else None for name, x in self._line.items()}
        with open(self._path, "a") as file:
            self._line_start = file.tell()
            print(json.dumps(strict), file=file)
        values = [{"tag": name, "simple_value": x} for name, x in scalars.items() if name != "step"]
        self._emit(step=self._line["step"], summary={"value": values})

    def _emit(self, **fields: Any) -> None:
        self._events.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()
