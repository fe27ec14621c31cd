"""`Dataset.pack`."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxdata._core.cache.index import cached_lengths, view_index
from jaxdata._core.errors import advise, one_of, optional_number, whole_number
from jaxdata._core.fields import Batch, Field, check_fields
from jaxdata._core.rows import Rows, as_indices, distinct, pick
from jaxdata._core.stream.order import derive_key, permuted
from jaxdata._core.transforms import packing
from jaxdata._core.transforms.checks import by_field, refuse_padding
from jaxdata._core.transforms.pad import padding
from jaxdata._core.view import View
from jaxdata._core.wrapper import Reindexed


class Packed(Reindexed):
    """Several examples in each row of a fixed length, with their segment ids and positions."""

    def __init__(
        self,
        view: View,
        lengths: Mapping[str, int],
        method: str,
        overflow: str,
        max_segments: int | None,
        seed: int | None,
        keep: Sequence[str],
    ) -> None:
        given = by_field(lengths, view.spec, "pack", "{'tokens': 1024}")
        one_of("method", method, ("best_fit", "concatenate"))
        one_of("overflow", overflow, ("error", "drop", "truncate", "split"))
        view.require_rows("pack")
        refuse_padding("pack", given, view.spec)
        self._kept = check_fields(keep, view.spec) if keep else ()
        super().__init__(view.select([*given, *self._kept]))
        self._sequences = view.select(given)
        self._capacity = {name: whole_number("length", length) for name, length in given.items()}
        self._longest = max(self._capacity.values())
        self._concatenate, self._overflow = method == "concatenate", overflow
        lossy = overflow in ("drop", "truncate")
        if self._concatenate and (lossy or len({*self._capacity.values()}) > 1):
            raise ValueError(
                'method="concatenate" cuts all fields at one length, and truncates nothing. Give '
                'them one length and leave overflow= out, or pass method="best_fit".'
            )
        self._max_segments = optional_number("max_segments", max_segments)
        self._slots = self._max_segments or self._longest
        self._seed = optional_number("seed", seed, 0)
        self.spec = {}
        for name, length in self._capacity.items():
            made = self._fields(name, length)
            if clash := made.keys() & self.spec.keys():
                raise ValueError(f"pack would make two fields named {clash.pop()!r}; rename one.")
            self.spec |= made
            self.made_from |= dict.fromkeys(made) | {name: name}
        for name in self._kept:
            field = view.spec[name]
            if None in field.shape or name in self.spec:
                raise ValueError(
                    f"keep= takes fields of a fixed shape that pack does not make, but {name!r} is "
                    f"{field}. Give it a length in pack, or pad it first."
                )
            shape = self._slots, *field.shape
            self.spec[name] = dataclasses.replace(field, shape=shape, default=None)
            self.made_from[name] = name
        settings = [[*self._capacity.items()], method, overflow, self._max_segments, self._seed]
        self.marks = ["pack", settings]
        self._index = view_index(self._sequences, self.marks, self._make_plan, "packing plan")
        self._report()

    def _fields(self, name: str, length: int) -> dict[str, Field]:
        field = self.view.spec[name]
        if field.dtype == object or not field.shape or None in field.shape[1:]:
            raise ValueError(
                f"pack joins sequences of numbers, but {name!r} is {field}. Turn text into token "
                "ids with map first."
            )
        dtype = np.int32 if field.dtype.kind in "iu" else field.dtype
        numbering = Field((length,), np.int32)
        return {
            name: dataclasses.replace(field, shape=(length, *field.shape[1:]), dtype=dtype),
            f"{name}_segment_ids": numbering,
            f"{name}_positions": numbering,
        }

    def _make_plan(self) -> Batch:
        lengths = np.stack(list(cached_lengths(self._sequences).values()), axis=1)
        capacity, count = np.array([*self._capacity.values()]), len(lengths)
        self._check(lengths, capacity)
        kept = np.minimum(lengths, capacity) if self._overflow == "truncate" else lengths
        if self._overflow == "drop":
            kept = lengths * (lengths <= capacity).all(1, keepdims=True)
        totals = {"items": lengths.sum(0), "kept": kept.sum(0)}
        totals["supervised"] = self._lost_targets(np.flatnonzero((kept < lengths).any(1)))
        order = np.arange(count)
        if self._seed is not None:
            order = permuted(derive_key("pack", self._seed), count, order)
            lengths = lengths[order]
        if self._overflow == "drop":
            whole = kept[order, 0] > 0
            order, lengths = order[whole], lengths[whole]
        slots = self._slots
        if self._concatenate:
            return totals | packing.plan_concatenated(lengths[:, 0], order, self._longest, slots)
        split = self._overflow == "split"
        return totals | packing.plan_best_fit(lengths, order, capacity, slots, split)

    def _lost_targets(self, rows: np.ndarray) -> np.ndarray:
        """How many supervised tokens these rows lose, by their loss masks."""
        count = np.zeros(1, np.int64)
        for name, length in self._capacity.items():
            if name.endswith("_loss_mask") and len(rows):
                start = length if self._overflow == "truncate" else 0
                for batch in self.view.take(rows, [name]).chunks():
                    count += sum(np.count_nonzero(mask[start:]) for mask in batch[name])
        return count

    def _check(self, lengths: np.ndarray, capacity: np.ndarray) -> None:
        names, over = list(self._capacity), lengths > capacity
        if not lengths.all():
            row, i = np.argwhere(lengths == 0)[0]
            raise self.view.locate(row).error(
                f"{names[i]!r} is empty, so it can't be a segment. Drop such rows first: "
                f"ds.filter(lambda example: len(example[{names[i]!r}]) > 0)."
            )
        none_left = self._overflow == "drop" and over.any(1).all()
        if none_left or (over.any() and self._overflow == "error" and not self._concatenate):
            row, i = np.argwhere(over)[0]
            raise self.view.locate(row).error(
                f"{names[i]!r} has {lengths[row, i]:,} items, more than the {capacity[i]:,} of a "
                f"packed row, as have {over.any(1).sum() - 1:,} other rows. Pack to a greater "
                'length, or pass overflow="split", overflow="truncate" or, if some rows fit, '
                'overflow="drop".'
            )
        unequal = (lengths != lengths[:, :1]).any(1)
        if not self._concatenate:
            unequal = (unequal | (capacity != capacity[0]).any()) & over.any(1)
        if unequal.any() and (self._concatenate or self._overflow == "split"):
            row = int(unequal.argmax())
            found = ", ".join(f"{n!r} has {k:,}" for n, k in zip(names, lengths[row], strict=True))
            raise self.view.locate(row).error(
                f"{found} items. Fields that are cut in several pieces need equal lengths, in each "
                'example and in pack. Pass method="best_fit" and overflow="truncate" for others.'
            )

    def _report(self) -> None:
        plan, fills = self._index.arrays, []
        for i, (name, length) in enumerate(self._capacity.items()):
            if i and name.endswith("_loss_mask"):
                continue
            items, kept = int(plan["items"][i]), int(plan["kept"][i])
            fills.append(f"{kept / (len(self) * length):.2%}")
            if kept < items:
                verb = "dropped" if self._overflow == "drop" else "truncated"
                lost = plan.get("supervised", [0])[0]  # which plans from 0.2 lack
                supervised = f", and {lost:,} supervised tokens" if lost else ""
                advise(
                    f"pack {verb} {items - kept:,} of {items:,} items ({1 - kept / items:.1%}) "
                    f'of {name!r}{supervised}. overflow="split" keeps them.'
                )
        self.summary = f"{' and '.join(fills)} full"

    def __len__(self) -> int:
        plan = self._index.arrays
        if self._concatenate:
            return packing.concatenated_rows(plan, self._longest)
        return len(plan["row_ends"])

    def _segments(self, rows: np.ndarray) -> packing.Segments:
        plan = self._index.arrays
        if self._concatenate:
            return packing.concatenated_segments(plan, rows, self._longest)
        return packing.best_fit_segments(plan, rows)

    def input_rows(self, rows: Rows) -> Rows:
        segments = self._segments(as_indices(rows))
        return segments.examples[segments.counts.cumsum() - segments.counts]

    def needed_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._segments(rows).examples

    def own_rows(self, rows: Rows) -> Rows:
        whole = len(distinct(rows)) == len(self)
        return range(len(self.view)) if whole else self.needed_rows(as_indices(rows))

    def make(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        segments, batch = self._segments(rows), {}
        # Fields that are cut alike are read together.
        groups = collections.defaultdict(list)
        for i, (name, capacity) in enumerate(self._capacity.items()):
            lengths = segments.lengths[:, 0 if self._concatenate else i]
            numbering = _numbering(segments.counts, lengths, capacity)
            batch[f"{name}_segment_ids"], batch[f"{name}_positions"] = numbering
            if name in fields:
                groups[lengths.tobytes()].append(name)
        for raw, names in groups.items():
            for name, items in self._items(segments, np.frombuffer(raw, np.int64), names).items():
                batch[name] = _padded(items, batch[f"{name}_segment_ids"])
        if kept := [name for name in fields if name in self._kept]:
            used = np.arange(self._slots) < segments.counts[:, None]
            for name, values in self.view.select(kept).read(segments.examples).items():
                batch[name] = padding(self.spec[name], len(rows))
                batch[name][used] = values
        return batch

    def _items(self, segments: packing.Segments, lengths: np.ndarray, names: list[str]) -> Batch:
        rows, starts = as_indices(pick(self.view.rows, segments.examples)), segments.starts
        batch = self.view.source.read_spans(rows, names, starts, starts + lengths)
        for name, items in batch.items():
            batch[name] = cast = items.astype(self.spec[name].dtype, copy=False)
            if not np.can_cast(items.dtype, cast.dtype) and (cast != items).any():
                first = tuple(np.argwhere(cast != items)[0])
                example = segments.examples[lengths.cumsum().searchsorted(first[0], "right")]
                raise self.view.locate(example).error(
                    f"{name!r} holds {items[first]}, which does not fit int32, the dtype of packed "
                    "integers. Map it to smaller numbers or to floats."
                )
        return batch


def _numbering(counts: np.ndarray, lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, ...]:
    """The segment ids and positions of rows that have `counts` segments of these lengths."""
    shape, firsts = (len(counts), capacity), counts.cumsum() - counts
    numbers = (np.arange(1, len(lengths) + 1) - firsts.repeat(counts)).astype(np.int32)
    offsets = lengths.cumsum() - lengths
    begins = (offsets - offsets[firsts].repeat(counts)).astype(np.int32)
    # A row's last segment is stretched over its padding, which is then zeroed.
    lasts, widths = firsts + counts - 1, lengths.copy()
    filled = begins[lasts] + lengths[lasts]
    widths[lasts] += capacity - filled
    ids, positions = numbers.repeat(widths).reshape(shape), begins.repeat(widths).reshape(shape)
    np.subtract(np.arange(capacity, dtype=np.int32), positions, out=positions)
    for row in np.flatnonzero(filled < capacity).tolist():
        ids[row, filled[row] :] = positions[row, filled[row] :] = 0
    return ids, positions


def _padded(items: np.ndarray, ids: np.ndarray) -> np.ndarray:
    shape = (*ids.shape, *items.shape[1:])
    if len(items) == ids.size:
        return items.reshape(shape)
    column = np.zeros(shape, items.dtype)
    column[ids > 0] = items
    return column
