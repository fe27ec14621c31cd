"""The steps at which a run logs, validates, saves and ends."""

import math
from fractions import Fraction
from typing import NamedTuple

# Weights are checked at least this often, however rare the logs.
_CHECK_EVERY = 1000


class Schedule(NamedTuple):
    """Periods in steps; None is never. An epoch need not be a whole number of steps."""

    last: int | None
    log: int
    validate: Fraction | int | None
    save: int | None

    def next_stop(self, step: int) -> int:
        """The first step after this one at which there is something to do."""
        periods = (self.log, self.validate, self.save, _CHECK_EVERY)
        stop = min(_next(step, period) for period in periods if period)
        return min(stop, self.last or stop)

    def even_count(self, limit: int) -> int:
        """A count of steps, up to `limit`, that leaves little over between two logs."""
        # One step would be another program, and then `log` could change the rounding.
        return max(math.ceil(self.log / math.ceil(self.log / limit)), min(limit, 2))


def _next(step: int, period: Fraction | int) -> int:
    return math.ceil((step // period + 1) * period)


def is_due(step: int, period: Fraction | int | None) -> bool:
    """Whether a period ends within the step that has just brought the count to `step`."""
    return period is not None and step > 0 and _next(step - 1, period) == step
