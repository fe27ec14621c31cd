"""`log_dir=`: the history as it grows, as JSON Lines and as TensorBoard events."""

import json
import math
import os
import time
import warnings
from pathlib import Path
from typing import Any

from flax import nnx

from jaxdata._core.cache.folder import replacing
from jaxdata._train.loop.hooks import Event
from jaxdata._train.loop.pace import Pace
from jaxdata._train.metrics import Entry, History
from jaxdata._train.step import optimizers

_LINES, _REPLACED = "history.jsonl", "replaced.jsonl"


def folder_of(log_dir: Any) -> Path:
    """The path of a `log_dir` argument."""
    if not isinstance(log_dir, str | os.PathLike) or not os.fspath(log_dir):
        raise TypeError(f"log_dir must be the path of a folder, got {log_dir!r:.80}.")
    folder = Path(log_dir).expanduser().absolute()
    if "://" in str(log_dir) or folder.is_file():
        raise ValueError(f"log_dir must be a local or mounted folder, got {log_dir}.")
    return folder


class Logs:
    """A hook that writes each history entry, with the speed since the one before.

    What an earlier run logged past the step that this one starts from is set aside.
    """

    def __init__(
        self, folder: Path, first: int, history: History, pace: Pace, optimizer: nnx.Optimizer
    ) -> None:
        # These two modules of TensorBoard import no TensorFlow.
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._history, self._pace, self._optimizer = history, pace, optimizer
        self._path, self._event, self._clock = folder / _LINES, event_pb2.Event, (0, 0.0, 0.0)
        folder.mkdir(parents=True, exist_ok=True)
        # The entry that ended a shorter run is not part of this run's history.
        kept = history.entries[-1]["step"] if history.entries else first
        self._lines = self._set_aside(kept)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.jaxdata"
        self._events = RecordWriter(open(folder / name, "wb"))  # noqa: SIM115
        self._emit(file_version="brain.Event:2")
        # Its readers ignore a folder's first START, and drop the steps from any later one on.
        for _ in range(2):
            self._emit(step=kept + 1, session_log={"status": "START"})
        logged = self._lines[-1]["step"] if self._lines else 0
        for entry in history.entries:
            if entry["step"] > logged:
                self._append(dict(entry))

    def _set_aside(self, kept: int) -> list[Entry]:
        """Move the lines past a step to the other file, and return the rest."""
        texts = self._path.read_text().splitlines() if self._path.exists() else []
        lines: list[Entry] = []
        for text in texts:
            try:
                if (line := json.loads(text))["step"] > kept:
                    break
            except (ValueError, KeyError, TypeError):  # such as the last line of a killed run
                break
            lines.append(line)
        if dropped := texts[len(lines) :]:
            with open(self._path.with_name(_REPLACED), "a") as file:
                file.writelines(f"{text}\n" for text in dropped)
            if not kept:
                warnings.warn(
                    f"{self._path} was of an earlier run, and this one starts at step 0. Its lines "
                    f"are now in {_REPLACED}. To compare runs, give each its own log_dir.",
                    stacklevel=4,
                )
        self._rewrite(lines)
        return lines

    def __call__(self, event: Event) -> None:
        if event.entry is not None:
            extras = self._speed() | optimizers.learning_rate(self._optimizer)
            self._append(event.entry | {k: v for k, v in extras.items() if k not in event.entry})
        elif self._history.entries and self._lines:  # a stopped run is validated afterwards
            entry, line = self._history.entries[-1], self._lines[-1]
            if entry["step"] == line["step"] and (new := entry.keys() - line.keys()):
                line.update(entry)
                self._rewrite(self._lines)
                self._scalars(entry["step"], {name: entry[name] for name in new})

    def _speed(self) -> Entry:
        before, self._clock = (
            self._clock,
            (self._pace.examples, self._pace.seconds, self._pace.waited),
        )
        examples, seconds, waited = (a - b for a, b in zip(self._clock, before, strict=True))
        if not examples or not seconds:  # the steps that compile are not timed
            return {}
        return {"examples_per_second": examples / seconds, "input_wait": min(1.0, waited / seconds)}

    def _append(self, line: Entry) -> None:
        self._lines.append(line)
        with open(self._path, "a") as file:
            file.write(_text(line))
        self._scalars(line["step"], {name: x for name, x in line.items() if name != "step"})

    def _rewrite(self, lines: list[Entry]) -> None:
        with replacing(self._path) as draft:
            draft.write_text("".join(map(_text, lines)))

    def _scalars(self, step: int, scalars: Entry) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._emit(step=step, summary={"value": values})

    def _emit(self, **fields: Any) -> None:
        self._events.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()

    def close(self) -> None:
        """Close the event file."""
        self._events.close()


def _text(line: Entry) -> str:
    """A line of strict JSON, which has no NaN."""
    finite = {
        k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in line.items()
    }
    return json.dumps(finite) + "\n"
