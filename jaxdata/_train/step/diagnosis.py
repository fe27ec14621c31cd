"""Saying what is wrong with a batch. A compiled step can only answer with NaN."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._checks import FieldError
from jaxdata._core.errors import listing
from jaxdata._device.dtypes import for_device


def device_fields(batch: Any) -> tuple[dict[str, Any], list[str]]:
    """The fields that a device can hold, and the names of the others."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"A batch is a dict of arrays, got {type(batch).__name__}. For (X, y) pairs, pass "
            "({'X': X, 'y': y} for X, y in pairs)."
        )
    fields = {name: for_device(name, value) for name, value in batch.items()}
    numeric = {name: array for name, array in fields.items() if array is not None}
    host_fields = [name for name in batch if name not in numeric]
    if not numeric:
        raise ValueError(
            f"No field of the batch can go to a device: {listing(host_fields)}. Turn text into "
            "numbers with Dataset.map, and give varying lengths a fixed one with Dataset.pad."
        )
    return numeric, host_fields


@contextlib.contextmanager
def noting_host_fields(host_fields: Sequence[str]) -> Iterator[None]:
    """Explain an error about a field that never reached the device."""
    try:
        yield
    except (KeyError, FieldError) as error:
        name = error.field if isinstance(error, FieldError) else next(iter(error.args), None)
        if name in host_fields:
            error.add_note(
                f"{name!r} holds text or varies in length, so it stays on the host. "
                "Turn text into numbers with Dataset.map; fix lengths with Dataset.pad."
            )
        raise


def label_fault(batch: dict[str, Any], prepare: Callable, score: Callable) -> str | None:
    """Run preprocessing and the loss eagerly, where they check labels, and give their complaint."""
    prepared = {}
    try:
        with jax.disable_jit(), jax.transfer_guard("allow"):
            prepared = prepare(jax.device_put(batch))
            score(prepared)
    except ValueError as error:
        name = getattr(error, "field", "")
        if name in prepared and name not in batch:
            for stored, values in batch.items():
                if np.array_equal(prepared[name], values):
                    return f"{error} {name!r} is the field {stored!r}."
        return str(error)
    except Exception:  # code that only runs compiled must not hide the failure being explained
        pass
    return None
