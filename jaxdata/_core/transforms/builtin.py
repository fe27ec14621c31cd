"""What jaxdata's own transforms tell `map` and streams about themselves."""

import functools
from collections.abc import Callable, Set
from typing import Any, Self, TypeVar

import numpy as np

from jaxdata._core.fields import Batch, Spec

F = TypeVar("F", bound=Callable)


class BuiltinTransform:
    """The base of the transforms in `jaxdata.images`. The defaults are right for any function."""

    #: Whether a stream may hand it images as `Encoded` objects.
    takes_encoded = False
    #: Fields that it neither writes to nor hands on, which a stream may lend from a cache.
    borrows: tuple[str, ...] = ()
    #: The only fields that it changes, if they are known. `map` reads the others without it.
    touches: tuple[str, ...] | None = None
    #: Whether `map` gives it batches. A `DataError`'s `record` is then a position in the batch.
    takes_batches = False
    #: The fields that it treats as masks.
    nearest: Set[str] = frozenset()
    #: Fields whose length it changes, which are never stacked, however alike a batch's rows are.
    ragged: Set[str] = frozenset()
    #: The name and arguments of the call that made it, by which a kept cache knows it.
    made_by: tuple

    def for_spec(self, spec: Spec) -> Self:
        """This transform, fitted to the fields of a dataset."""
        return self

    def batched(
        self, read: Callable[[np.ndarray], Batch], rows: np.ndarray, draw: Callable[[int], Any]
    ) -> Batch | None:
        """What calling it on each row gives, in less time; or None if that must be done.

        `draw(count)` is `random(count)` of each row's generator.
        """
        return None

    def result_spec(self, spec: Spec) -> Spec:
        """Correct the fields that `map` learnt from a few results, which may agree by chance."""
        return spec


def traits(function: object) -> BuiltinTransform:
    """What is known of a function: itself if it is built in, and otherwise the defaults."""
    return function if isinstance(function, BuiltinTransform) else BuiltinTransform()


def operation(make: F) -> F:
    """Decorate a function that makes a transform, so that a new release of it rebuilds no cache."""

    @functools.wraps(make)
    def noting(*args: Any, **kwargs: Any) -> BuiltinTransform:
        transform = make(*args, **kwargs)
        transform.made_by = make.__name__, args, sorted(kwargs.items())
        return transform

    return noting  # type: ignore[return-value]
