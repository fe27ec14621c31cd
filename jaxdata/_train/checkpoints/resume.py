"""The checkpoints of a run: Orbax holds the arrays, and a manifest says what run they are of."""

import contextlib
import itertools
import math
from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

from flax import nnx

from jaxdata._core.errors import listing, unknown
from jaxdata._core.fingerprint import digest
from jaxdata._core.identity.walker import NoDigestError, digests
from jaxdata._core.stream.phases.states import check_state
from jaxdata._core.stream.plan import read_batch
from jaxdata._train import classes
from jaxdata._train.checkpoints import folders, snapshot
from jaxdata._train.checkpoints.writer import Writer
from jaxdata._train.job import Job, Saving
from jaxdata._train.metrics import Entry, History
from jaxdata._train.step import ema, optimizers

# A transform has changed if both have. Its code may hold a random state, and its results may come
# from a global one.
_TRANSFORM = {"transform", "transformed rows"}
_TRANSFORMED_ROWS = 8


def _digests(job: Job) -> dict[str, str]:
    """A digest of each setting that changes the trained weights, and can be digested."""
    model, optimizer = job.objects
    attributes = [x for _, x in nnx.iter_graph(model) if isinstance(x, float | FunctionType)]
    settings = dict(job.step._asdict(), model=attributes, optimizer=optimizer.tx)
    begun = [phase for phase in job.stream._phases if phase.start < job.schedule.last]
    settings["transform"] = [(phase.plan.transform, phase.plan.batch_transform) for phase in begun]
    with contextlib.suppress(Exception):  # a bad row raises when its turn comes
        settings["transformed rows"] = [
            read_batch(
                phase.plan,
                phase.start,
                phase.slots[: None if phase.plan.batch_transform else _TRANSFORMED_ROWS],
            )
            for phase in begun
            if phase.plan.is_transformed
        ]
    found = {}
    for name, value in settings.items():  # one by one, as a change renumbers what they share
        with contextlib.suppress(NoDigestError):
            found[name] = digest(digests([(name, value)]))
    return found


def optimizer_difference(manifest: Mapping, optimizer: nnx.Optimizer) -> str:
    """How the saved optimizer differs, in words. This one may lack the average of `fit(ema=)`."""
    was, now = manifest["optimizer_parts"], optimizers.parts(optimizer)
    if was != now:
        return f"its state was made of {listing(was)}, now of {listing(now)}"
    arrays = snapshot.Snapshot(optimizer).describe()
    saved = {
        k: v for k, v in manifest["optimizer"].items() if k in arrays or "jaxdata_ema" not in k
    }
    return snapshot.difference(saved, arrays)


class Checkpoints(Writer):
    """Resumes a job from a folder, and saves it there."""

    def __init__(self, job: Job, saving: Saving, held: contextlib.ExitStack) -> None:
        super().__init__(saving.directory, saving.keep, job.placement, held)
        self._job, self._metric = job, saving.best
        self._model, self._optimizer = job.objects
        #: The metric with its best `step` and `value`. A run without `keep_best` passes it on.
        self._best: Any = self.manifest.get("best")
        #: The steps that `keep_every` spares, in this call or an earlier one.
        self._kept, self._keep_every = set(self.manifest.get("kept", [])), saving.keep_every
        self._hyperparameters = optimizers.hyperparameters(job.objects)
        #: Their values as the caller gave them, before the run or a checkpoint moved any.
        self._given = [optimizers.on_host(each).tolist() for each in self._hyperparameters]
        #: By `steps`, the settings of each call that has trained the run. A script may have stages.
        self._settings = self.manifest.get("settings", {}) | {str(job.schedule.last): _digests(job)}
        # The phases keep their samples. They are read now, as a save may be due to a row's fault.
        job.stream._state_at(job.schedule.last)

    def resume(self) -> dict[str, Any]:
        """Load the newest checkpoint in place, and return its `progress`; nothing if there is none.

        Raises:
            ValueError: The folder is of another run. Nothing in it has changed.
        """
        if self.manifest:
            self._load()
        self.prepare()
        self.frozen.watch(snapshot.Snapshot(self._model).weights)
        return self.manifest.get("progress", {})

    def save_if(self, due: bool, step: int, history: History, validated: Collection[str]) -> None:
        """Begin this step's checkpoint if it is `due`, or if the step is the best so far.

        `validated` names the metrics that only some entries of the history have.
        """
        latest = history.latest
        is_best = self._metric and latest.get("step") == step and self._offer(latest, validated)
        if step == self.newest and is_best:  # it was resumed, and has only now been validated
            self._commit(self.manifest | {"best": self._best}, self._wait_for_hosts)
            self._wait_for_hosts()
        elif step != self.newest and (due or is_best):
            model, optimizer = map(snapshot.Snapshot, self._job.objects)
            if self._keep_every:
                steps = *folders.complete_steps(self.root), step
                self._kept |= {each for each in steps if each % self._keep_every == 0}
            manifest = {
                "step": step,
                "seed": self._job.seed,
                "stream": self._job.stream._state_at(step),
                **model.manifest(classes.class_names(self._model)),
                "optimizer": optimizer.describe(),
                "optimizer_parts": optimizers.parts(self._optimizer),
                "progress": history.to_json() | {"step": step},
                "best": self._best,
                "kept": sorted(self._kept),
                "hyperparameters": self._given,
                "settings": self._settings,
            }
            trees = {"model": model.arrays, "optimizer": optimizer.arrays}
            validated_model = optimizers.at_evaluation_weights(*self._job.objects)
            if validated_model is not self._model:
                trees["validated"] = snapshot.Snapshot(validated_model).arrays
            self.write(step, trees, manifest | {"trees": list(trees)})
        self.raise_if_failed()

    def _offer(self, entry: Entry, validated: Collection[str]) -> bool:
        """Note the entry as the best, if it is."""
        name, known = self._metric["name"], {*entry, *validated} - {"step"}
        if name not in known:
            raise ValueError(f"keep_best: {unknown('metric', name, sorted(known))}")
        value, sign = entry.get(name, math.nan), 1 if self._metric["mode"] == "min" else -1
        is_best = sign * value < (sign * self._best["value"] if self._best else math.inf)
        # A validation function or a callback may give each host another number.
        is_best = self._placement.any_host(self._is_main and is_best)
        if is_best:
            self._best = self._metric | {"step": entry["step"], "value": value}
        return is_best

    def _load(self) -> None:
        manifest = self.manifest
        if "optimizer" not in manifest:
            raise ValueError(
                f"{self.root} holds a model from jaxdata.save, not a run to carry on. To "
                "train from its weights, restore them and pass another checkpoint_dir=."
            )
        model, optimizer = map(snapshot.Snapshot, self._job.objects)
        if problem := self._mismatch(model) or self._mismatch_if_finished():
            raise ValueError(
                f"The checkpoint {self.folder} is of another {problem} "
                "To start a new run, pass another checkpoint_dir=."
            )
        folders.verify(self.folder, manifest)
        changed = self._changed_hyperparameters()
        trees = {"model": model.arrays, "optimizer": optimizer.arrays}
        loaded = snapshot.load(self.folder, manifest, trees)
        model.update(loaded["model"])
        classes.remember(self._model, manifest.get("classes", {}))
        optimizer.update(loaded["optimizer"])
        optimizers.set_batches_seen(self._optimizer, manifest["step"])
        for variable, value in changed:
            variable.set_value(value)

    def _changed_hyperparameters(self) -> list[tuple[nnx.Variable, Any]]:
        """Those that the caller gives otherwise than last time. The others are the run's state."""
        job, given = self._job, self._given
        # Before version 3 there is no record, but only these two functions can have moved one.
        unrecorded = given if job.callback or job.step.custom else []
        before = self.manifest.get("hyperparameters", unrecorded)
        if optimizers.batches_seen(self._optimizer):  # it holds the state, and any change to it
            self._given, before = before or given, []
        return [
            (variable, variable.get_value())
            for variable, now, was in itertools.zip_longest(self._hyperparameters, given, before)
            if now != was
        ]

    def _mismatch(self, model: snapshot.Snapshot) -> str | None:
        """What differs from the run that was saved, as the end of a sentence."""
        manifest, job = self.manifest, self._job
        if difference := snapshot.difference(manifest["model"], model.describe()):
            return f"model: {difference}."
        averaged = any(name.startswith(ema.PREFIX) for name in manifest["optimizer"])
        if averaged != bool(job.step.ema):
            return f"run: it was trained {'with' if averaged else 'without'} ema=."
        if difference := optimizer_difference(manifest, self._optimizer):
            return f"optimizer: {difference}."
        try:
            check_state(job.stream._phases, manifest["stream"])
        except ValueError as error:
            return f"stream. {error}"
        if manifest["seed"] != job.seed:
            return f"run: fit's seed was {manifest['seed']}, now {job.seed}."
        if self._best and not self._metric.items() <= self._best.items():
            return (
                "run: it has kept its best checkpoint by "
                f"keep_best={(self._best['name'], self._best['mode'])}, which can't be compared "
                "with another metric, or with scores of other validation data. Pass both as they "
                "were, or leave keep_best out."
            )
        return None

    def _mismatch_if_finished(self) -> str | None:
        """Other settings take effect from the next step on, so they need one."""
        last, saved = self._job.schedule.last, self.manifest.get("settings")
        if not saved or not last or last > self.newest:
            return None
        was, now = saved.get(str(last)), self._settings[str(last)]
        changed = {"steps"} if was is None else {name for name, _ in was.items() - now.items()}
        if not changed >= _TRANSFORM:
            changed -= _TRANSFORM
        if not self._placement.any_host(self._is_main and bool(changed)):
            return None
        return (
            f"run: it has reached step {self.newest} with other {listing(sorted(changed))}, and "
            "no step is left to take with these. Raise steps to train further, or pass steps=0 to "
            "load it."
        )
