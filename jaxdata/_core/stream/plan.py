"""A stream as data, and its batches as a pure function of that data."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._core.cache.policy import Purpose, prepare
from jaxdata._core.errors import advise, call_user
from jaxdata._core.fields import Batch, Example, as_value, deep_copy, examples
from jaxdata._core.fingerprint import digest
from jaxdata._core.rows import as_indices, in_pieces
from jaxdata._core.source import ANY_SHAPE, ENCODED, Checksums
from jaxdata._core.stream.collate import Collator, within_padding
from jaxdata._core.stream.damaged import read_replacing
from jaxdata._core.stream.order import Blocks, derive_key
from jaxdata._core.stream.sampling.mixture import Mixture
from jaxdata._core.stream.sampling.part import Part
from jaxdata._core.transforms.builtin import BuiltinTransform, traits
from jaxdata._core.transforms.checks import returned_fields
from jaxdata._core.view import View, fingerprint_of_all
from jaxdata._core.workers.pickling import Cloudpickled

Transform = Callable[[Example, np.random.Generator], Example]
BatchTransform = Callable[[Batch, np.random.Generator], Mapping[str, Any]]

# An order costs much the same for one batch as for this many positions.
_TABLE_POSITIONS = 2048


class Buckets(NamedTuple):
    """The length buckets of a plan, whose view holds their rows one bucket after another."""

    edges: dict[str, list[int]]
    #: For each bucket that has rows: where they end, and the whole view padded to its lengths.
    stops: np.ndarray
    views: list[View]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Everything that decides a stream's batches. It pickles."""

    view: View
    order: Part | Mixture
    batch_size: int
    seed: int = 0
    shuffle: bool | Blocks = False
    transform: Transform | None = None
    batch_transform: BatchTransform | None = None
    buckets: Buckets | None = None
    #: For a mixture: the views that `view` joins, and the settings that a saved state holds.
    parts: Sequence[View] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: For a mixture: each dataset's weight as it was given.
    weights: Mapping[Any, float] = dataclasses.field(default_factory=dict)
    #: The classes of `mix(source=)` up to this phase, and what makes the plan with other classes.
    sources: Sequence[Any] = ()
    arrange: Any = None
    damaged: str = "error"
    #: The batches that `then` has passed over so far. Step `s` gives batch `s + skipped`.
    skipped: int = 0
    #: What was wrong with each row that has been replaced, by its row of the view's source.
    faults: dict[int, str] = dataclasses.field(default_factory=dict)
    _tables: dict[int, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        functions = {k: Cloudpickled(vars(self)[k]) for k in ("transform", "batch_transform")}
        return vars(self) | functions | {"_tables": {}}

    @property
    def is_transformed(self) -> bool:
        """Whether a user's function has a part in the batches."""
        return self.transform is not None or self.batch_transform is not None

    @property
    def is_plain(self) -> bool:
        """Whether a batch is just some rows of the view."""
        return not self.is_transformed and self.buckets is None

    @property
    def purpose(self) -> Purpose:
        """How the view is read, for the cache's policy."""
        return "blocks" if isinstance(self.shuffle, Blocks) else "epochs"

    @functools.cached_property
    def is_decoded(self) -> bool:
        """Whether the view's values were in memory or in a cache when reading began."""
        return self.view.is_decoded

    def identity(self) -> dict[str, Any]:
        """What a saved state is a position in. Saved states hold it, so only add to it."""
        identity = {
            "seed": self.seed,
            "batch_size": self.batch_size,
            "rows": len(self.view),
            "transform": self.transform is not None,
            "shuffle": dict(vars(self.shuffle)) if self.purpose == "blocks" else bool(self.shuffle),
            "data": fingerprint_of_all(self.parts) if self.parts else self.view.fingerprint(),
            **self.settings,
        }
        if self.buckets:
            identity["buckets"] = self.buckets.edges
        if self.purpose == "blocks" and self.shuffle.size == "auto":  # type: ignore[union-attr]
            identity["chunks"] = [[*view.source.chunk] for view in self.parts or [self.view]]
        if self.batch_transform:
            identity["batch_transform"] = True
        if weights := self.order.leaves[0].member.weights_digest:
            identity["row_weights"] = weights
        return identity

    def checksums(self) -> dict[str, str]:
        """Digests of the files' content. Two states are compared by those that both have."""
        found = self.view.source.checksums
        kinds = {kind: {getattr(each, kind) for each in found} for kind in Checksums._fields}
        return {k: digest(sorted(sums)) for k, sums in kinds.items() if sums and None not in sums}

    def position(self, step: Any) -> Any:
        """Where a step's batch begins in the order."""
        return (step + self.skipped) * self.batch_size

    def parts_at(self, step: int) -> Iterator[tuple]:
        """`Mixture.parts` of a step's batch."""
        return self.order.parts(self.position(step) + np.arange(self.batch_size))

    def indices(self, step: int, count: int, slots: np.ndarray) -> np.ndarray:
        """The view's rows in some slots of `count` batches, one batch per line."""
        if self.position(step + count) >= 2**62:
            raise ValueError(f"Step {step} is past the end of any run; positions stop at 2**62.")
        positions = self.position(np.arange(step, step + count)[:, None]) + slots
        return self.order.rows(positions.ravel()).reshape(count, -1)

    def rows_at(self, step: int, slots: np.ndarray) -> View:
        """The rows in some slots of one batch."""
        count = max(1, _TABLE_POSITIONS // self.batch_size)
        first = step - step % count
        table = self._tables.get(first)
        if table is None:
            if len(self._tables) > 1:
                self._tables.clear()
            table = self._tables[first] = self.indices(first, count, np.arange(self.batch_size))
        return self.view_of(table[step - first, slots])

    def view_of(self, rows: np.ndarray) -> View:
        """Some rows of one batch, at the lengths of their bucket."""
        view = self.view
        if self.buckets is not None:
            view = self.buckets.views[bisect.bisect(self.buckets.stops, rows[0])]
        return view.take(rows)

    def prepare(self) -> None:
        """Do what must come before the first batch."""
        view = self.view
        if self.transform is None:
            view.source.check_batchable(view.fields)
        prepare(view, self.purpose, strict=self.transform is None and self.damaged == "error")
        scattered = self.purpose == "epochs" and (self.shuffle or isinstance(self.order, Mixture))
        if view.source.remote and scattered and not view.is_decoded:
            advise(
                "A global shuffle or a mix of remote data costs about one request per row, or a "
                "copy of each Parquet file. Use stream(shuffle=jaxdata.Blocks()), or keep a copy "
                "with cache=True."
            )


def read_batch(plan: Plan, step: int, slots: np.ndarray) -> Batch:
    """Some slots of a step's batch. This is a worker's whole job."""
    if plan.batch_transform is None:
        return read_replacing(_read_rows, plan, step, slots)
    batch = read_replacing(_read_rows, plan, step, np.arange(plan.batch_size))
    key = (derive_key("batch", plan.seed) << 64) + step + plan.skipped
    rng = np.random.Generator(np.random.PCG64(key))
    result = call_user(
        lambda: f"transforming the batch of step {step}", plan.batch_transform, batch, rng
    )
    result = returned_fields(result, "batch_transform")
    return {name: _own_part(name, result[name], slots, plan.batch_size) for name in result}


def _own_part(name: str, values: Any, slots: np.ndarray, batch_size: int) -> np.ndarray:
    """A copy of that part of the leading axis which the slots are of the batch."""
    array = as_value(values)
    held = np.isin(np.arange(batch_size), slots)
    parts = batch_size // int(np.gcd.reduce(np.flatnonzero(np.diff(held)) + 1, initial=batch_size))
    if not array.ndim or len(array) % parts:
        raise ValueError(
            f"batch_transform gave {name!r} the shape {array.shape}, but it needs a leading axis "
            f"that divides among {parts} host(s). Pad it, or return one group for each device."
        )
    return deep_copy(array[held[:: batch_size // parts].repeat(len(array) // parts)])


def _read_rows(plan: Plan, step: int, slots: np.ndarray, view: View) -> Batch:
    rows, transform = as_indices(view.rows), plan.transform
    if transform is None:
        return view.source.read(rows, view.fields)
    # Importing numpy.random would delay the first batch of every other stream.
    from jaxdata._core.stream.generators import generators, uniforms

    if isinstance(transform, BuiltinTransform):
        transform = transform.for_spec(view.spec)
    known = traits(transform)
    encoded = known.takes_encoded and not plan.is_decoded
    decoding = (ENCODED if encoded else ANY_SHAPE)._replace(borrowed=known.borrows)
    read = functools.partial(view.source.read, fields=view.fields, decoding=decoding)
    seeds = derive_key("transform", plan.seed), slots + plan.position(step)
    if batch := known.batched(read, rows, functools.partial(uniforms, *seeds)):
        return batch
    rngs, collator = generators(*seeds), Collator(view, known.ragged)
    if plan.buckets and known is not transform:
        padded = {name: view.spec[name] for name in plan.buckets.edges}
        transform = functools.partial(within_padding, transform, padded)

    def doing() -> str:
        return f"transforming {view.locate(i)}"

    # A few at a time, so that full-size images never pile up.
    count = 64 if plan.is_decoded or encoded else 8
    batches = map(read, in_pieces(rows, count))
    for i, example in enumerate(itertools.chain.from_iterable(map(examples, batches))):
        collator.put(i, example, call_user(doing, transform, type(example)(example), next(rngs)))
    return collator.finish()
