"""When the automatic cache is built, and of which rows."""

from typing import Literal

from jaxdata._core.cache.cached import AutoCached
from jaxdata._core.cache.folder import warn_unwritable
from jaxdata._core.errors import CacheWriteError, DataError, advise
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
# are then likely to be read too, and a stream for each class must not take a pass for each.
_WHOLE_FRACTION = 0.5
_MAX_PARTS = 4


def prepare(view: View, purpose: Purpose, strict: bool = True) -> None:
    """Open the caches behind a view, and build those that its purpose repays.

    A damaged row makes the build give up with a warning. It raises only if `strict`, and the read
    is sure to meet the same fault.
    """
    source = view.source
    if not len(view) or not view.fields or view.is_decoded:
        return
    if isinstance(source, AutoCached):
        rows = distinct(view.rows)
        with source.lock:
            _prepare(source, rows, view.fields, purpose, strict)
    elif isinstance(source, Wrapper):
        for inner in source.inputs(view.rows, view.fields):
            prepare(inner, purpose, strict and not source.changes_any(view.fields))


def _prepare(
    source: AutoCached, rows: Rows, fields: tuple[str, ...], purpose: Purpose, strict: bool
) -> None:
    whole, fraction = range(len(source)), len(rows) / len(source)
    if fraction == 1 or len(source.parts[fields[0]]) >= _MAX_PARTS:
        choices: list[Rows] = [whole]
    else:
        choices = [whole, rows] if fraction >= _WHOLE_FRACTION else [rows]
    source.open_cache(whole, fields)
    source.open_cache(rows, fields)
    wanted = {
        "epochs": True,
        "blocks": source.always,  # its first batch must not wait, unless the user said so
        "pass": fraction >= _MIN_PASS_FRACTION,
        "look": source.always and fraction >= _MIN_PASS_FRACTION,
    }[purpose]
    for chosen in choices:
        if not wanted or source.is_decoded(rows, fields):
            return
        view = source.view.take(chosen, fields)
        try:
            if source.always or view.row_size() * len(chosen) <= AUTO_BYTES:
                source.build_cache(view)
        except CacheWriteError as error:
            warn_unwritable(error)
            return
        except DataError as error:
            if strict and fraction == 1:
                raise
            if chosen is choices[-1]:
                advise(f"Reading {source.title} without a cache: {error}")
