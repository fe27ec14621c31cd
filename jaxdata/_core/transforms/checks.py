"""Checks that several operations make of their arguments and of what users' functions return."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxdata._core.fields import NO_FIELDS, Spec, check_fields, flatten


def by_field(given: Any, spec: Spec, operation: str, example: str) -> dict[str, Any]:
    """An argument that maps fields or groups to values, with the groups spelled out.

    A field's loss mask gets its value too.
    """
    if not isinstance(given, Mapping) or not given:
        raise TypeError(f"{operation} needs a mapping such as {example}, got {given!r:.80}.")
    chosen = {name: given[group] for group in given for name in check_fields([group], spec)}
    for name, value in [*chosen.items()]:
        if (mask := f"{name}_loss_mask") in spec:
            chosen.setdefault(mask, value)
    shape = spec["input_ids"].shape if "input_ids" in chosen else None
    left = [name for name in spec.keys() - chosen if spec[name].shape == shape]
    # An attention mask of varying length marks no padding.
    if "labels" in left or ("attention_mask" in left and shape != (None,)):
        raise ValueError(
            f"{operation} would leave 'labels' or 'attention_mask' behind, which say what is to be "
            "predicted. Give them the length of 'input_ids' too, or leave them out with select."
        )
    return chosen


def refuse_overwriting(operation: str, names: Iterable[str], taken: Iterable[str]) -> None:
    """Raise if a field that an operation adds is there already."""
    for name in set(names).intersection(taken):
        raise ValueError(
            f"{operation} would overwrite the field {name!r}; drop it with select, or rename it."
        )


def refuse_padding(operation: str, names: Iterable[str], spec: Spec) -> None:
    """Raise if an operation would take the padding that `pad` or `pack` added for items."""
    for name in names:
        marked = f"{name}_length" in spec or f"{name}_segment_ids" in spec
        if marked and spec[name].shape[:1] not in ((), (None,)):
            raise ValueError(
                f"{name!r} is already padded or packed, and {operation} would take its padding "
                f"for items. Call {operation} on the dataset from before that."
            )


def returned_fields(result: Any, function: str, spec: Spec = NO_FIELDS) -> dict[str, Any]:
    """What a user's function returned, as a flat dict. `spec` says which fields are JSON."""
    if not isinstance(result, Mapping) or not result:
        raise TypeError(f"{function} must return a dict of fields, got {result!r:.80}.")
    return flatten(result, spec)
