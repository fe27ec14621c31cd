"""The steps at which a run logs, validates, saves and ends."""

import bisect
import functools
import math
import sys
from typing import Any, NamedTuple

# Weights are checked at least this often, however rare the logs.
_CHECK_EVERY = 1000


class Epochs(NamedTuple):
    """Passes over a stream's rows. Each batch, skipped or not, is its phase's share of one."""

    #: For each phase: its start, its end, the batches that it skips, and that share.
    phases: tuple

    def done(self, step: int) -> Any:
        """The epochs before a step."""
        return sum(
            (min(step, end) - start + skip) * share
            for start, end, skip, share in self.phases
            if start < step
        )

    @functools.lru_cache(8)  # noqa: B019, as it holds only numbers
    def step_of(self, epochs: Any) -> int:
        """The first step before which so many epochs are done."""
        return bisect.bisect_left(range(sys.maxsize), epochs, key=self.done)


class Schedule(NamedTuple):
    """Periods in steps; None is never."""

    last: int | None
    log: int
    validate: Epochs | int | None
    save: int | None

    def next_stop(self, step: int) -> int:
        """The first step after this one at which there is something to do."""
        # No step lies past `last`, so it serves as a period too.
        return min(_next(step, period) for period in (*self, _CHECK_EVERY) if period)

    def even_count(self, limit: int) -> int:
        """A count of steps, up to `limit`, that leaves little over between two logs."""
        # One step would be another program, and then `log` could change the rounding.
        return max(math.ceil(self.log / math.ceil(self.log / limit)), min(limit, 2))


def _next(step: int, period: Epochs | int) -> int:
    if isinstance(period, Epochs):
        return period.step_of(period.done(step) // 1 + 1)
    return (step // period + 1) * period


def is_due(step: int, period: Epochs | int | None) -> bool:
    """Whether a period ends within the step that has just brought the count to `step`."""
    return period is not None and step > 0 and _next(step - 1, period) == step
