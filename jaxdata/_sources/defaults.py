"""The `default=` of a field in `spec=`, for loaders whose records may lack a value."""

import numpy as np

from jaxdata._core.columns import default_value
from jaxdata._core.fields import Field, Spec


def check_default(name: str, field: Field) -> None:
    """Refuse a default that its field can't hold."""
    try:
        if field.default is not None:
            default_value(field)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The default of {name!r}, {field.default!r:.80}, is no value of {field}: {error}."
        ) from None


def default_row(field: Field) -> np.ndarray:
    """The default as a whole value, perhaps read-only. One item fills it, with 1 for any length."""
    value = default_value(field)
    shape = [1 if length is None else length for length in field.shape]
    return value if value.ndim else np.broadcast_to(value, shape)


def defaults_of(spec: Spec) -> dict[str, str]:
    """The fields' defaults, as the fingerprints of JSON Lines and WebDataset hold them."""
    return {
        name: repr(np.asarray(field.default).tolist())
        for name, field in spec.items()
        if field.default is not None
    }
