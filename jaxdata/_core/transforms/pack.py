"""`Dataset.pack`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.cache.index import Index, cached_lengths, content_key
from jaxdata._core.errors import log, unknown, whole_number
from jaxdata._core.fields import Batch, Field, check_fields
from jaxdata._core.fingerprint import digest
from jaxdata._core.rows import Rows, as_indices, pick
from jaxdata._core.source import STRICT, Decoding
from jaxdata._core.stream.order import derive_key, permuted
from jaxdata._core.transforms import packing
from jaxdata._core.transforms.pad import refuse_padding
from jaxdata._core.view import View
from jaxdata._core.wrapper import Reindexed

_METHODS = ("best_fit", "concatenate")
_OVERFLOWS = ("error", "truncate", "split")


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
    ) -> None:
        if not isinstance(lengths, Mapping) or not lengths:
            raise TypeError(f"pack needs a mapping such as {{'tokens': 1024}}, got {lengths!r}.")
        for name, value, known in [
            ("method", method, _METHODS),
            ("overflow", overflow, _OVERFLOWS),
        ]:
            if value not in known:
                raise ValueError(unknown(name, value, known))
        view.require_rows("pack")
        self._capacity = {
            name: whole_number("length", length)
            for group, length in lengths.items()
            for name in check_fields([group], view.spec)
        }
        super().__init__(dataclasses.replace(view, fields=tuple(self._capacity)))
        refuse_padding("pack", self._capacity, view.spec)
        self._concatenate, self._overflow = method == "concatenate", overflow
        if self._concatenate and (overflow == "truncate" or len({*self._capacity.values()}) > 1):
            raise ValueError(
                'method="concatenate" cuts all fields at one length, and truncates nothing. Give '
                'them one length and leave overflow= out, or pass method="best_fit".'
            )
        self._max_segments = (
            None if max_segments is None else whole_number("max_segments", max_segments)
        )
        self._seed = None if seed is None else whole_number("seed", seed, 0)
        self._settings = [
            list(self._capacity.items()),
            method,
            overflow,
            self._max_segments,
            self._seed,
        ]
        self.spec = {}
        self._made_from: dict[str, str] = {}
        for name, length in self._capacity.items():
            made = self._fields(name, length)
            if clash := made.keys() & self.spec.keys():
                raise ValueError(f"pack would make two fields named {clash.pop()!r}; rename one.")
            self.spec |= made
            self._made_from |= dict.fromkeys(made, name)
        key = content_key(self.view)
        self._index = Index(key and [key, "pack", self._settings], self._make_plan, "packing plan")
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
        lengths = np.stack(list(cached_lengths(self.view).values()), axis=1)
        capacity, count = np.array([*self._capacity.values()]), len(lengths)
        self._check(lengths, capacity)
        totals = {"items": lengths.sum(0), "kept": lengths.sum(0)}
        if self._overflow == "truncate":
            totals["kept"] = np.minimum(lengths, capacity).sum(0)
        order = np.arange(count)
        if self._seed is not None:
            order = permuted(derive_key("pack", self._seed), count, order)
            lengths = lengths[order]
        slots = self._max_segments or int(capacity.max())
        if self._concatenate:
            return totals | packing.plan_concatenated(lengths[:, 0], order, int(capacity[0]), slots)
        split = self._overflow == "split"
        return totals | packing.plan_best_fit(lengths, order, capacity, slots, split)

    def _check(self, lengths: np.ndarray, capacity: np.ndarray) -> None:
        names, over = list(self._capacity), lengths > capacity
        if not lengths.all():
            row, i = np.argwhere(lengths == 0)[0]
            raise self.view.locate(row).error(
                f"{names[i]!r} is empty, so it can't be a segment. Drop such rows first: "
                f"ds.filter(lambda example: len(example[{names[i]!r}]) > 0)."
            )
        if over.any() and self._overflow == "error" and not self._concatenate:
            row, i = np.argwhere(over)[0]
            raise self.view.locate(row).error(
                f"{names[i]!r} has {lengths[row, i]:,} items, more than the {capacity[i]:,} of a "
                f'packed row, as have {over.any(1).sum() - 1:,} other rows. Pass overflow="split" '
                'or overflow="truncate", or pack to a greater length.'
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
            items, kept = int(plan["items"][i]), int(plan["kept"][i])
            fills.append(f"{kept / (len(self) * length):.2%}")
            if kept < items:
                lost = f"{items - kept:,} of {items:,} items ({1 - kept / items:.1%})"
                log.warning('pack truncated %s of %r. overflow="split" keeps them.', lost, name)
        self.summary = f"{' and '.join(fills)} full"

    def __len__(self) -> int:
        plan = self._index.arrays
        if self._concatenate:
            return packing.concatenated_rows(plan, max(self._capacity.values()))
        return len(plan["row_ends"])

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.view.fingerprint(), "pack", self._settings)

    def _segments(self, rows: np.ndarray) -> packing.Segments:
        plan = self._index.arrays
        if self._concatenate:
            return packing.concatenated_segments(plan, rows, max(self._capacity.values()))
        return packing.best_fit_segments(plan, rows)

    def changes(self, field: str) -> bool:
        return True

    def input_fields(self, fields: Sequence[str]) -> Sequence[str]:
        return [name for name in self._capacity if name in fields]

    def input_rows(self, rows: Rows) -> Rows:
        segments = self._segments(as_indices(rows))
        return segments.examples[segments.counts.cumsum() - segments.counts]

    def needed_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._segments(rows).examples

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        segments, batch = self._segments(rows), {}
        names, needed = list(self._capacity), {self._made_from[name] for name in fields}
        # Fields that are cut alike are read together.
        groups: dict[tuple, list[str]] = {}
        for i, name in enumerate(names):
            if name in needed:
                lengths = segments.lengths[:, 0 if self._concatenate else i]
                groups.setdefault((self._capacity[name], lengths.tobytes()), []).append(name)
        for (capacity, raw), group in groups.items():
            lengths = np.frombuffer(raw, np.int64)
            ids, positions = _numbering(segments.counts, lengths, capacity)
            items = self._items(segments, lengths, self.input_fields([*{*group} & {*fields}]))
            for name in group:
                own = name == group[-1]
                batch[f"{name}_segment_ids"] = ids if own else ids.copy()
                batch[f"{name}_positions"] = positions if own else positions.copy()
                if name in items:
                    batch[name] = _padded(items[name], ids)
        return {name: batch[name] for name in fields}

    def _items(self, segments: packing.Segments, lengths: np.ndarray, names: Any) -> Batch:
        if not names:
            return {}
        rows, starts = as_indices(pick(self.view.rows, segments.examples)), segments.starts
        batch = self.view.source.read_spans(rows, names, starts, starts + lengths)
        for name, items in batch.items():
            batch[name] = cast = items.astype(self.spec[name].dtype, copy=False)
            if not np.can_cast(items.dtype, cast.dtype) and (lost := cast != items).any():
                first = tuple(np.argwhere(lost)[0])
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
