"""What jaxdata's own transforms tell `map` and streams about themselves."""

from collections.abc import Set
from typing import Self

from jaxdata._core.fields import Spec


class BuiltinTransform:
    """The base of the transforms in `jaxdata.images`. The defaults are right for any function."""

    #: Whether a stream may hand it images as `Encoded` objects.
    takes_encoded = False
    #: Fields that it neither writes to nor hands on, which a stream may lend from a cache.
    borrows: tuple[str, ...] = ()
    #: The only fields that it changes, if they are known. `map` reads the others without it.
    touches: tuple[str, ...] | None = None
    #: The fields that it treats as masks.
    nearest: Set[str] = frozenset()

    def for_spec(self, spec: Spec) -> Self:
        """This transform, fitted to the fields of a dataset."""
        return self

    def result_spec(self, spec: Spec) -> Spec:
        """Correct the fields that `map` learnt from a few results, which may agree by chance."""
        return spec


def traits(function: object) -> BuiltinTransform:
    """What is known of a function: itself if it is built in, and otherwise the defaults."""
    return function if isinstance(function, BuiltinTransform) else BuiltinTransform()
