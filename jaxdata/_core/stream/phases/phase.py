"""The stretch of a stream that has one plan, and how its datasets carry on into the next."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import listing
from jaxdata._core.fields import Batch
from jaxdata._core.identity.samples import samples_of
from jaxdata._core.stream.plan import Plan
from jaxdata._core.stream.reader import Reader
from jaxdata._core.stream.sampling.part import Member, Part
from jaxdata._core.view import describe_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Phase:
    """A plan from the step `start` on. The plan is read by the steps of the whole stream.

    Attributes:
        slots: The rows of each batch that `shard=` chose.
        resting: The parts of earlier phases' datasets that sit this one out.
    """

    plan: Plan
    slots: np.ndarray
    threads: int | None
    processes: int
    start: int = 0
    #: The arguments of `then`, for a saved state.
    call: dict[str, int] = dataclasses.field(default_factory=dict)
    resting: Sequence[Part] = ()

    def __str__(self) -> str:
        plan = self.plan
        weights = f" with weights {plan.weights}" if plan.weights else ""
        skip = f", skipping {self.call['skip']:,}" if self.call.get("skip") else ""
        return (
            f"batches of {plan.batch_size} from {len(plan.view.rows):,} rows{weights}, "
            f"seed {plan.seed}{skip}"
        )

    def open_reader(self, slots: np.ndarray) -> Reader:
        """A reader that moves no stream. Close it after use."""
        return Reader(self.plan, slots, self.threads, self.processes)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What a saved state knows of the phase, but for the content of its data."""
        return self.plan.identity() | self.call

    @functools.cached_property
    def samples(self) -> Batch:
        return samples_of(self.plan)

    @property
    def members(self) -> list[Member]:
        return [*_by_member(self.plan.order.leaves())]

    @property
    def datasets(self) -> list[str]:
        """A digest of each dataset's source and chosen rows."""
        return [member.lineage.content for member in self.members]

    def progress(self, step: int) -> dict[Member, list[Part]]:
        """The parts of every dataset so far, as they stand before a step."""
        order = self.plan.order.map_parts(np.array([self.plan.position(step)]), Part.at)
        return _by_member([*self.resting, *order.leaves()])

    def epochs(self, step: int) -> Any:
        """See `Stream.epochs`."""
        epochs = dict.fromkeys(self.plan.weights, 0.0)
        for member, parts in self.progress(step).items():
            epochs[member.name] = sum(map(Part.read_count, parts)) / len(member.view.rows)
        return epochs if self.plan.weights else epochs[None]

    def followed_by(self, other: "Phase", step: int, skip: int, restart: bool) -> "Phase":
        """`other` from a step on, with each dataset where this phase leaves it."""
        earlier, later = self.progress(step), _by_member(other.plan.order.leaves())
        carried = {}
        for new, old in _match(later, earlier).items():
            parts = earlier.pop(old)
            was, now = _arrangement(parts), _arrangement(later[new])
            changed = [what for what in now if now[what] != was[what]]
            if not changed:
                carried.update(zip(later[new], parts, strict=True))
            elif not restart:
                name = "" if new.name is None else f" {new.name!r}"
                raise ValueError(
                    f"The dataset{name} can't carry on at step {step}, as it has changed in "
                    f"{listing(changed)}. Keep that as it was, or pass restart=True to give the "
                    "dataset a fresh epoch."
                )

        def carry_on(part: Part, turns: np.ndarray) -> Part:
            resumed = copy.copy(carried.get(part, part))
            resumed.member, resumed.turns = part.member, turns
            return resumed

        # The turns go on from the step too, so that short phases don't all round one way, and an
        # unchanged mixture gives the same batches.
        skipped = self.plan.skipped
        turns = np.array([(step + skipped) * other.plan.batch_size])
        order = other.plan.order.map_parts(turns, carry_on)
        return dataclasses.replace(
            other,
            plan=dataclasses.replace(other.plan, order=order, skipped=skipped + skip),
            start=step,
            call={"start": step, "skip": skip},
            resting=[part for parts in earlier.values() for part in parts],
        )


def _by_member(parts: Iterable[Part]) -> dict[Member, list[Part]]:
    grouped = collections.defaultdict(list)
    for part in parts:
        grouped[part.member].append(part)
    return grouped


def _match(later: Iterable[Member], earlier: Iterable[Member]) -> dict[Member, Member]:
    """Each later member's earlier self. Where a mix has one dataset twice, names decide."""
    pairs = [(new, old) for new in later for old in earlier if new.lineage.matches(old.lineage)]
    matched: dict[Member, Member] = {}
    for new, old in sorted(pairs, key=lambda pair: pair[0].name != pair[1].name):
        if old not in matched.values():
            matched.setdefault(new, old)
    return matched


def _arrangement(parts: list[Part]) -> dict[str, Any]:
    """What a dataset's order is an order of."""
    member = parts[0].member
    return {
        "packing": member.lineage.packing,
        "bucket edges": member.edges and [member.edges, *(describe_rows(p.chosen) for p in parts)],
        "row weights": member.weights_digest,
        "kind of shuffle": parts[0].shuffle,
    }
