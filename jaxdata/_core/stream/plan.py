"""A stream as data, and its batches as a pure function of that data."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxdata._core.cache.policy import Purpose, prepare
from jaxdata._core.errors import user_fault
from jaxdata._core.fields import Batch, Example, examples
from jaxdata._core.fingerprint import digest
from jaxdata._core.pickling import Cloudpickled
from jaxdata._core.rows import as_indices, pick
from jaxdata._core.source import ANY_SHAPE, ENCODED, Checksums
from jaxdata._core.stream.collate import Collator
from jaxdata._core.stream.order import Blocks, BlockShuffled, Order, Sequential, derive_key
from jaxdata._core.view import View, fingerprint_of_all

Transform = Callable[[Example, np.random.Generator], Example]

# An order costs much the same for one batch as for this many positions.
_TABLE_POSITIONS = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Everything that decides a stream's batches. It pickles."""

    view: View
    order: Order
    batch_size: int
    seed: int
    shuffle: bool | Blocks
    transform: Transform | None
    #: For a mixture: the views that `view` joins, and the settings that a saved state holds.
    parts: tuple[View, ...] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _tables: dict[int, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k != "is_decoded"}
        return state | {"transform": Cloudpickled(self.transform), "_tables": {}}

    @functools.cached_property
    def is_decoded(self) -> bool:
        """Whether the view's values were in memory or in a cache when reading began."""
        return self.view.is_decoded

    def identity(self) -> dict[str, Any]:
        """What a saved state is a position in. Saved states hold it, so only add to it."""
        blocks = isinstance(self.shuffle, Blocks)
        return {
            "seed": self.seed,
            "batch_size": self.batch_size,
            "rows": len(self.view.rows),
            "transform": self.transform is not None,
            "shuffle": dict(vars(self.shuffle)) if blocks else bool(self.shuffle),
            **self.settings,
            "data": fingerprint_of_all(self.parts) if self.parts else self.view.fingerprint(),
        }

    def checksums(self) -> dict[str, str]:
        """Digests of the files' content. Two states are compared by those that both have."""
        found = self.view.source.checksums
        kinds = {kind: {getattr(each, kind) for each in found} for kind in Checksums._fields}
        return {k: digest(sorted(sums)) for k, sums in kinds.items() if sums and None not in sums}

    def positions(self, step: int, count: int, slots: np.ndarray) -> np.ndarray:
        """Stream positions of some slots of `count` batches, one batch per line."""
        if (step + count) * self.batch_size >= 2**62:
            raise ValueError(f"Step {step} is past the end of any run; positions stop at 2**62.")
        return np.arange(step, step + count)[:, None] * self.batch_size + slots

    def indices(self, step: int, count: int, slots: np.ndarray) -> np.ndarray:
        """The view's rows at those positions."""
        return self.order.rows(self.positions(step, count, slots).ravel()).reshape(count, -1)

    def source_rows(self, step: int, slots: np.ndarray) -> np.ndarray:
        """The source's rows in some slots of one batch."""
        count = max(1, _TABLE_POSITIONS // self.batch_size)
        first = step - step % count
        if (table := self._tables.get(first)) is None:
            indices = self.indices(first, count, np.arange(self.batch_size))
            if len(self._tables) > 1:
                self._tables.clear()
            table = self._tables[first] = as_indices(pick(self.view.rows, indices))
        return table[step - first, slots]

    def prepare(self) -> None:
        """Do what must come before the first batch."""
        source, fields = self.view.source, self.view.fields
        if self.transform is None:
            source.check_batchable(fields)
        purpose: Purpose = "blocks" if isinstance(self.shuffle, Blocks) else "epochs"
        prepare(self.view, purpose, strict=self.transform is None)
        scattered = not isinstance(self.order, Sequential | BlockShuffled)
        if source.remote and scattered and not self.view.is_decoded:
            warnings.warn(
                "A global shuffle or a mix of remote data costs about one request per row, which "
                "is slow. Use stream(shuffle=jaxdata.Blocks()), or keep a copy with cache=True.",
                stacklevel=5,
            )


def read_batch(plan: Plan, step: int, slots: np.ndarray) -> Batch:
    """Some slots of a step's batch. This is a worker's whole job."""
    view, transform, rows = plan.view, plan.transform, plan.source_rows(step, slots)
    if transform is None:
        return view.source.read(rows, view.fields)
    if hasattr(transform, "for_spec"):
        transform = transform.for_spec(view.spec)
    decoded = plan.is_decoded
    encoded = getattr(transform, "takes_encoded", False) and not decoded
    first_seed = (derive_key("transform", plan.seed) << 64) + step * plan.batch_size
    collator = Collator(view.source, rows)
    # A few at a time, so that full-size images never pile up.
    count = 64 if decoded or encoded else 8
    for start in range(0, len(rows), count):
        part = slice(start, start + count)
        batch = view.source.read(rows[part], view.fields, ENCODED if encoded else ANY_SHAPE)
        # Seeding holds the interpreter lock, and takes far longer just after a decode.
        rngs = [np.random.Generator(np.random.PCG64(first_seed + s)) for s in slots[part].tolist()]
        for i, (example, rng) in enumerate(zip(examples(batch), rngs, strict=True), start):
            try:
                result = transform(dict(example), rng)
            except Exception as error:
                user_fault(error, f"While transforming {view.source.locate(int(rows[i]))}.")
                raise
            collator.put(i, example, result)
    return collator.finish()
