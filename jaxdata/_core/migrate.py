"""Recognising the states and caches that earlier releases stored."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxdata._core.cache.folder import open_store
from jaxdata._core.cache.store import Store
from jaxdata._core.fields import Batch
from jaxdata._core.fingerprint import batch_digest, digest, evenly_spaced
from jaxdata._core.source import ANY_SHAPE
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper, walk

if TYPE_CHECKING:
    from jaxdata._core.stream.plan import Plan


def without_partition_fields(plan: "Plan") -> "Plan":
    """A plan with the fingerprint that it had before 0.3, when Hive's folders and a folder's
    metadata gave no fields. It is not for reading.
    """
    return dataclasses.replace(plan, view=_strip(plan.view), parts=[*map(_strip, plan.parts)])


def _strip(view: View) -> View:
    added, source = {name for part in walk(view) for name in part.source.partitions}, view.source
    if added:
        source = object.__new__(type(source))  # copy.copy would take the way of pickling
        vars(source).update(vars(view.source), partitions={})
        vars(source).pop("fingerprint", None)
        if isinstance(source, Wrapper):
            source.views = [*map(_strip, source.views)]
            source.view = source.views[0]
    return View(source, view.rows, tuple(name for name in view.fields if name not in added))


def advice_for_old_state(view: View) -> str:
    """For a state that does not match: the arguments that read the files as before 0.3."""
    advice = []
    for source in dict.fromkeys(part.source for part in walk(view)):
        paths = [str(version.path) for version in source.file_versions]
        if not isinstance(source, Wrapper) and paths != sorted(paths):
            advice.append(
                " Before 0.3, shards were sorted as text, with part.10 before part.2. If the state "
                f"is that old, pass the files as this list: {sorted(paths)}."
            )
        if source.partitions:
            fields = [name for name in source.spec if name not in source.partitions]
            advice.append(
                " Before 0.3, key=value folders and metadata files gave no fields. If the state is "
                f"that old, pass fields={fields}."
            )
    return "".join(advice)


def old_cache(
    view: View, path: Path, version: str | int | None, rows: np.ndarray, sample: Batch
) -> Store | None:
    """The entry that 0.2 named by this sample, or 0.1 by four rows if it agrees with the sample."""
    old = _strip(view)
    view, sample = view.select(old.fields), {name: sample[name] for name in old.fields}
    key = digest(old.fingerprint(), [file[1:3] for file in view.source.file_versions])
    if version is not None:
        key = digest(key, "version", version)
    wide = batch_digest(sample)
    narrow = batch_digest(view.read(evenly_spaced(len(view), 4), ANY_SHAPE))
    store = open_store(path / f"columns-{digest(key, narrow)}")
    if store is not None and batch_digest(store.read(rows, view.fields)) == wide:
        return store
    return open_store(path / f"columns-{digest(key, wide)}")
