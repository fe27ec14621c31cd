"""`Dataset.filter`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata._core.cache.policy import prepare
from jaxdata._core.errors import call_user
from jaxdata._core.fields import examples
from jaxdata._core.progress import Progress
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.view import View


def passing_rows(view: View, test: Callable[[Any], Any], batched: bool) -> np.ndarray:
    """The positions of the rows that pass a test."""
    if not callable(test):
        raise TypeError(f"filter needs a function, got {test!r:.80}. For a mask, use ds[mask].")

    def ask(given: Any, position: int, shape: tuple[int, ...]) -> np.ndarray:
        answer = call_user(
            lambda: f"filtering {'from ' if batched else ''}{view.locate(position)}", test, given
        )
        verdict = np.asarray(answer)
        if verdict.dtype != bool or verdict.shape != shape:
            wanted = "one bool per row" if batched else "True or False"
            raise TypeError(
                f"{view.locate(position)}: filter's function must return {wanted}, "
                f"got {answer!r:.80}."
            )
        return verdict

    def verdicts(part: range) -> np.ndarray:
        if batched:
            return ask(view.read(part), part.start, (len(part),))
        rows = zip(examples(view.read(part, ANY_SHAPE)), part, strict=True)
        return np.array([ask(example, position, ()) for example, position in rows], bool)

    prepare(view, "pass", strict=False)
    found = [np.empty(0, bool)]
    with Progress("Filtering", len(view)) as progress:
        for part in view.map_chunks(verdicts, threaded=not view.is_decoded):
            found.append(part)
            progress.advance(len(part))
    return np.flatnonzero(np.concatenate(found))
