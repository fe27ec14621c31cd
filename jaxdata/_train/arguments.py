"""Checking `fit`'s arguments, and gathering them into the settings of `job.py`."""

import math
import numbers
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import whole_number
from jaxdata._core.stream.plan import Plan
from jaxdata._core.stream.stream import Stream, check_divides
from jaxdata._train.checkpoints import folders
from jaxdata._train.job import Job, Saving, Speed
from jaxdata._train.loop.feed import obstacle_to_residence
from jaxdata._train.loop.schedule import Epochs


def epochs_of(stream: Any) -> Epochs | None:
    """The passes over a Stream's rows; None for another iterable of batches."""
    if isinstance(stream, Stream):
        stream._check_open()
        phases, skipped = [], 0
        for start in sorted({phase.start for phase in stream._phases}):
            phase, end = stream._phase_at(start)
            share = Fraction(phase.plan.batch_size, len(phase.plan.view))
            phases.append((start, end, phase.plan.skipped - skipped, share))
            skipped = phase.plan.skipped
        return Epochs(tuple(phases))
    if isinstance(stream, Dataset | Mapping | str) or not isinstance(stream, Iterable):
        raise TypeError(
            f"fit takes a Stream or an iterable of batches, got {type(stream).__name__}. Pass "
            "dataset.stream(batch_size); for arrays, jaxdata.from_arrays makes the dataset."
        )
    return None


def last_step(steps: Any, epochs: Any, epoch: Epochs | None) -> int | None:
    """The step to stop at; None to read an iterable to its end."""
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
    return epoch.step_of(Fraction(str(epochs)))  # by way of text, so that 0.1 is a tenth


def period(name: str, value: Any, default: Any, needs: str, subject: Any) -> Any:
    """The steps between two things that are done only if the argument `needs` is given."""
    if subject is not None:
        return default if value is None else whole_number(name, value)
    if value is not None:
        raise ValueError(f"{name} does nothing without {needs}. Pass both or neither.")
    return None


def seed(value: Any) -> int:
    """The `seed=` argument."""
    if whole_number("seed", value, 0) >= 2**32:
        raise ValueError(f"seed must be below 2**32, as JAX ignores the higher bits; got {value}.")
    return int(value)


def micro_batches(accumulate: Any, train_step: Any) -> int:
    """The `accumulate=` argument."""
    count = whole_number("accumulate", accumulate)
    if count > 1 and train_step:
        raise ValueError("accumulate is part of fit's own update, which train_step replaces.")
    return count


def decay(ema: Any) -> float | None:
    """The `ema=` argument."""
    if ema is None:
        return None
    if not (isinstance(ema, numbers.Real) and 0 < float(ema) < 1):
        raise ValueError(f"ema must be a decay above 0 and below 1, such as 0.999; got {ema!r}.")
    return float(ema)


def speed(stream: Any, resident: Any, steps_per_dispatch: Any, donate: Any) -> Speed:
    """The three speed switches."""
    for name, switch in {"resident": resident, "donate": donate}.items():
        if not isinstance(switch, bool) and switch != "auto":
            raise ValueError(f'{name} must be True, False or "auto", got {switch!r}.')
    if steps_per_dispatch != "auto":
        steps_per_dispatch = whole_number("steps_per_dispatch", steps_per_dispatch)
    if resident is True:
        _require_stream(stream, "resident=True")
    if steps_per_dispatch not in ("auto", 1):
        _require_stream(stream, "steps_per_dispatch")
    donate = isinstance(stream, Stream) if donate == "auto" else donate
    return Speed(resident, steps_per_dispatch, donate)


def _require_stream(stream: Any, argument: str) -> None:
    if not isinstance(stream, Stream):
        raise ValueError(
            f"{argument} needs a Stream, which can be read at any step; got "
            f"{type(stream).__name__}. Pass dataset.stream(batch_size)."
        )


def validation_sets(validation: Any) -> Mapping[str, Any]:
    """The `validation=` argument, by the prefix of each set's metrics."""
    if validation is None:
        return {}
    if not isinstance(validation, Mapping):
        return {"val": validation}
    if not validation or not all(isinstance(name, str) and name for name in validation):
        raise ValueError(
            'Several validation sets each need a name, as in {"val": a, "shifted": b}; got the '
            f"names {list(validation)}."
        )
    return validation


def log_folder(log_dir: Any) -> Path | None:
    """The `log_dir=` argument."""
    if log_dir is None:
        return None
    if folders.is_remote(log_dir):
        raise ValueError("log_dir must be a local or mounted folder, not a URL.")
    return Path(folders.path_argument("log_dir", log_dir))


def saving(
    stream: Any, directory: Any, keep: Any, keep_every: Any, keep_best: Any, sets: Mapping
) -> Saving | None:
    """The arguments about checkpoints; None without a `checkpoint_dir`."""
    keep = whole_number("keep_checkpoints", keep)
    keep_every = period("keep_every", keep_every, None, "checkpoint_dir", directory)
    if directory is not None:
        _require_stream(stream, "checkpoint_dir")
        return Saving(directory, keep, keep_every, _best_metric(keep_best, sets))
    if keep_best is not None:
        raise ValueError("keep_best keeps a checkpoint, so it needs checkpoint_dir.")
    return None


def _best_metric(keep_best: Any, sets: Mapping) -> dict[str, Any]:
    match keep_best:
        case None:
            return {}
        case str(name) if name.endswith("loss"):
            mode = "min"
        case [str(name), "min" | "max" as mode]:
            pass
        case _:
            raise ValueError(
                'keep_best must be a name that ends in "loss", or a name and a direction, such as '
                f'("val_accuracy", "max") or ("val_error", "min"); got {keep_best!r}.'
            )
    # Of two prefixes that fit, the longer sorts last.
    scored = sets.get(max((each for each in sets if name.startswith(f"{each}_")), default=""))
    data = scored._view.fingerprint() if isinstance(scored, Dataset) else None
    return {"name": name, "mode": mode, "data": data}


def check_phase(job: Job, plan: Plan) -> None:
    """Refuse a phase that does not suit the devices, before the run has come to it."""
    size, accumulate, devices = plan.batch_size, job.step.accumulate, job.placement.count
    check_divides(size, accumulate, "micro-batches")
    check_divides(size, devices, "devices")
    if size // devices < accumulate:
        raise ValueError(
            f"accumulate={accumulate} gives micro-batches of fewer rows than the {devices} "
            f"devices, so some would have no work. Pass accumulate={size // devices}, or use a "
            "larger batch."
        )
    if job.speed.resident is not True:
        return
    if plan.damaged == "replace":
        plan.prepare()  # a cache that can be built shows that no row is damaged
    if obstacle := obstacle_to_residence(plan, job.placement):
        raise ValueError(f'The data can\'t be resident: {obstacle}. Pass resident="auto".')


def check_hosts(job: Job) -> None:
    """Refuse a `shard=` that does not suit the hosts, and hosts whose arguments differ."""
    stream, placement, state = job.stream, job.placement, {}
    if isinstance(stream, Stream):
        held = len(stream._slots)
        if held not in (stream.batch_size, stream.batch_size / placement.hosts):
            raise ValueError(
                f"The stream's shard= holds {held} of each {stream.batch_size} rows, but "
                f"{placement.hosts} host(s) train. Leave shard= out: fit shares the rows out."
            )
        if placement.hosts > 1:
            later = [(phase.identity, phase.plan.checksums()) for phase in stream._phases[1:]]
            state = stream._state_at(0) | {"samples": None, "phases": later}
    placement.agree(
        {
            **{f"the stream's {name}": value for name, value in state.items()},
            "seed": job.seed,
            "the steps to run, log and save at": job.schedule,
            "accumulate": job.step.accumulate,
            "ema": job.step.ema,
            "keep_best": job.saving and job.saving.best,
        }
    )
