"""A batch on its way into a compiled function: preprocessing, and the fields that it lacks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxdata._checks import FieldError

Arrays = dict[str, Any]
Preprocess = Callable[..., Any]


@contextlib.contextmanager
def explaining_absent_fields() -> Iterator[None]:
    """Add to an error about a missing field that it may never have reached the device."""
    try:
        yield
    except (KeyError, FieldError) as error:
        name = repr(error.field) if isinstance(error, FieldError) else error
        error.add_note(
            f"If {name} holds text or varies in length, it stays on the host. "
            "Turn text into numbers with Dataset.map; fix lengths with Dataset.pad."
        )
        raise


def preprocessed(preprocess: Preprocess | None, batch: Arrays, key: Any = None) -> Arrays:
    """The batch after `preprocess`; no key means evaluation."""
    result = preprocess(dict(batch), key) if preprocess else batch
    if not isinstance(result, Mapping):
        raise TypeError(f"preprocess must return the batch, a dict; got {type(result).__name__}.")
    # Padding must stay uncounted even when `preprocess` builds a new dict.
    return {name: batch[name] for name in ("_mask", "_weight") if name in batch} | dict(result)
