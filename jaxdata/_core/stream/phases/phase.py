"""The stretch of a stream that has one plan, and how its datasets carry on into the next."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxdata._core.errors import differing
from jaxdata._core.fields import Batch
from jaxdata._core.identity.samples import samples_of
from jaxdata._core.stream.plan import Plan
from jaxdata._core.stream.sampling.mixture import Mixture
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
    resting: dict[Member, list[Part]] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        plan = self.plan
        weights = f" with weights {plan.weights}" if plan.weights else ""
        if plan.order.leaves[0].quotas:
            weights = " with row weights"
        skip = f", {plan.skipped:,} skipped" if plan.skipped else ""
        return (
            f"batches of {plan.batch_size} from {len(plan.view):,} rows{weights}, "
            f"seed {plan.seed}{skip}"
        )

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What a saved state knows of the phase, but for the content of its data."""
        later = {"start": self.start, "skipped": self.plan.skipped}
        return self.plan.identity() | {key: value for key, value in later.items() if value}

    @functools.cached_property
    def samples(self) -> Batch:
        return samples_of(self.plan)

    @property
    def datasets(self) -> list[str]:
        """A digest of each dataset's source and chosen rows."""
        return [member.lineage.content for member in by_member(self.plan.order)]

    def order_at(self, step: int) -> Part | Mixture:
        """The order, with its parts as they stand before a step."""
        return self.plan.order.at(np.array([self.plan.position(step)]))

    def epochs(self, step: int) -> dict[Any, float]:
        """The epochs of every dataset so far, by its latest name."""
        epochs = dict.fromkeys(self.plan.weights, 0.0)
        for member, parts in (self.resting | by_member(self.order_at(step))).items():
            read = sum(int(part.left[-1]) + 1 - len(part.left) for part in parts)
            epochs[member.name] = read / len(member.view)
        return epochs

    def followed_by(self, other: "Phase", step: int, skip: int, restart: bool) -> "Phase":
        """`other` from a step on, with each dataset where this phase leaves it."""
        # A name keeps its id in the source field, so that one id never means two datasets.
        plan = other.plan
        sources = [*dict.fromkeys([*self.plan.sources, *plan.sources])]
        made = plan.arrange(sources) if plan.arrange and plan.sources != sources else plan
        # The turns go on from the step too, so that short phases don't all round one way, and an
        # unchanged mixture gives the same batches.
        skipped = self.plan.skipped
        order = made.order.at(np.array([(step + skipped) * plan.batch_size]))
        for part in order.leaves:
            part.left = Part.left
        earlier, later = self.resting | by_member(self.order_at(step)), by_member(order)
        for new, old in _match(later, earlier).items():
            parts = earlier.pop(old)
            changed = differing(_arrangement(parts), _arrangement(later[new]))
            if not changed:
                for part, before in zip(later[new], parts, strict=True):
                    part.order, part.quotas, part.left = before.order, before.quotas, before.left
            elif not restart:
                name = "" if new.name is None else f" {new.name!r}"
                raise ValueError(
                    f"The dataset{name} can't carry on at step {step}, as it differs in "
                    f"{' and '.join(changed)}. Keep that as it was, or pass restart=True to give "
                    "the dataset a fresh epoch."
                )
        plan = dataclasses.replace(
            plan,
            view=made.view,
            buckets=made.buckets,
            parts=made.parts,
            order=order,
            skipped=skipped + skip,
            sources=sources,
        )
        return dataclasses.replace(other, plan=plan, start=step, resting=earlier)


def by_member(order: Part | Mixture) -> dict[Member, list[Part]]:
    """Each dataset's parts."""
    grouped: dict[Member, list[Part]] = {}
    for part in order.leaves:
        grouped.setdefault(part.member, []).append(part)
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
