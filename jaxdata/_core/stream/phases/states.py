"""Saved states. One holds the first phase's keys, and under `phases` those begun since."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core import migrate
from jaxdata._core.errors import differing, whole_number
from jaxdata._core.fingerprint import is_close
from jaxdata._core.stream.phases.phase import Phase

# Version 2 added `checksums`, and version 3 `samples` and `phases`.
STATE_VERSION = 3
_NOT_IDENTITY = {"version", "step", "checksums", "samples", "phases"}


def _begun(phases: Sequence[Phase], step: int) -> list[Phase]:
    return [phases[0], *(phase for phase in phases[1:] if phase.start < step)]


def state_at(phases: Sequence[Phase], step: int) -> dict[str, Any]:
    """The state of a stream that has delivered the batches before a step."""
    first, *later = (
        {
            **phase.identity,
            "checksums": phase.plan.checksums(),
            "samples": {name: sample.tolist() for name, sample in phase.samples.items()},
        }
        for phase in _begun(phases, step)
    )
    return {"version": STATE_VERSION, "step": step, **first, **({"phases": later} if later else {})}


def check_state(phases: Sequence[Phase], state: Mapping[str, Any]) -> None:
    """Raise unless these phases give the batches that came before a saved state."""
    if not isinstance(state, Mapping) or not {"version", "step"} <= state.keys():
        raise ValueError(f"Expected the dict that get_state returns, got {state!r:.200}.")
    if state["version"] not in range(1, STATE_VERSION + 1):
        raise ValueError(
            f"This stream state has format version {state['version']}, and this jaxdata reads "
            f"up to version {STATE_VERSION}. Upgrade jaxdata."
        )
    step = whole_number("step", state["step"], 0)
    for saved, phase in itertools.zip_longest(
        [state, *state.get("phases", ())], _begun(phases, step)
    ):
        if phase is None:
            problem = f"it had then({saved.get('start', 0)}, ...), which this one lacks"
        elif saved is None:
            problem = f"it reached step {step} without this one's then({phase.start}, ...)"
        else:
            problem = "; ".join(_differences(saved, phase) or _other_content(saved, phase))
            if problem and phase.start:
                problem = f"from step {phase.start}, {problem}"
        if problem:
            raise ValueError(
                f"The saved state is of another stream: {problem}. Build the stream as it was, or "
                f"start afresh. To change course, add the new stream at the saved step or later: "
                f"old_stream.then({step}, new_stream)."
                f"{migrate.advice_for_old_state(phases[0].plan.view)}"
            )


def _differences(saved: Mapping[str, Any], phase: Phase) -> list[str]:
    now = identity = phase.identity
    if saved.get("data") != now["data"]:
        now = now | migrate.without_partition_fields(phase.plan).identity()
    words = {"data": "the dataset's fingerprint", "batch_size": "batch size"}
    return [
        f"{words.get(key, key)} was {saved.get(key)!r:.80}, now {identity.get(key)!r:.80}"
        for key in differing(saved, now)
        if key not in _NOT_IDENTITY
    ]


def _other_content(saved: Mapping[str, Any], phase: Phase) -> Iterator[str]:
    """How the checksums and samples differ that both a state and a phase have."""
    sums = saved.get("checksums")
    if sums and any(sums.get(k, now) != now for k, now in phase.plan.checksums().items()):
        yield "the data files have the same sizes, but other content"
    for name, was in saved.get("samples", {}).items():
        now = phase.samples.get(name)
        if now is not None and not is_close(np.array(was), now):
            yield f"{name} has changed from {was!s:.80} to {now.tolist()!s:.80}"
