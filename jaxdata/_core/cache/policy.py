"""When the automatic cache is built, and of which rows. Nothing else decides that."""

from collections.abc import Iterator
from typing import Literal

from jaxdata._core.cache.cached import AutoCached, rows_key
from jaxdata._core.cache.folder import warn_unwritable
from jaxdata._core.errors import CacheWriteError, DataError, log
from jaxdata._core.rows import Rows, distinct
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper

#: How a view is about to be read: for ever, for ever by `Blocks`, in one pass that may well be
#: repeated, or in one that is not worth a cache.
Purpose = Literal["epochs", "blocks", "pass", "look"]

AUTO_BYTES = 1 << 30
# One pass over less of a source than this builds nothing.
_MIN_PASS_FRACTION = 0.125
# From this fraction, or after this many smaller views, the whole source is cached: the other rows
# are then likely to be read too.
_WHOLE_FRACTION = 0.5
_MAX_PARTS = 4


def prepare(view: View, purpose: Purpose, strict: bool = True) -> None:
    """Open the caches behind a view, and build those that its purpose repays.

    A damaged row makes the build give up with a warning. It raises only if `strict`, and the read
    is sure to meet the same fault.
    """
    for part, unchanged in _file_views(view, strict):
        source = part.source
        assert isinstance(source, AutoCached)
        with source.lock:
            _prepare(source, distinct(part.rows), part.fields, purpose, unchanged)


def _file_views(view: View, unchanged: bool) -> Iterator[tuple[View, bool]]:
    """The uncached views of file sources that a view needs, and whether it passes them on."""
    source = view.source
    if not len(view.rows) or not view.fields or view.is_decoded:
        return
    if isinstance(source, AutoCached):
        yield view, unchanged
    elif isinstance(source, Wrapper):
        unchanged = unchanged and not any(map(source.changes, view.fields))
        for inner in source.inputs(view.rows, view.fields):
            yield from _file_views(inner, unchanged)


def _prepare(
    source: AutoCached, rows: Rows, fields: tuple[str, ...], purpose: Purpose, strict: bool
) -> None:
    whole, fraction = range(len(source)), len(rows) / len(source)
    rows = whole if fraction == 1 else rows
    source.open_cache(whole, fields)
    source.open_cache(rows, fields)
    wanted = {
        "epochs": True,
        "blocks": source.always,  # its first batch must not wait, unless the user said so
        "pass": fraction >= _MIN_PASS_FRACTION,
        "look": source.always and fraction >= _MIN_PASS_FRACTION,
    }[purpose]
    crowded = source.count_parts(fields) >= _MAX_PARTS
    choices = [whole] * (crowded or fraction >= _WHOLE_FRACTION) + [rows] * (not crowded)
    for chosen in choices if wanted else ():
        attempt = rows_key(chosen), fields
        if attempt in source.tried or source.is_decoded(rows, fields):
            continue
        try:
            if (
                source.always
                or source.view.take(chosen, fields).row_size() * len(chosen) <= AUTO_BYTES
            ):
                source.build_cache(chosen, fields)
        except CacheWriteError as error:
            source.tried.update((rows_key(each), fields) for each in choices)
            warn_unwritable(error)
        except DataError as error:
            if strict and rows is whole:
                raise
            if chosen is choices[-1]:
                log.warning("Reading %s without a cache: %s", source.title, error)
        source.tried.add(attempt)
