"""What the rest of jaxdata may know of a Dataset, a Stream or Batches beyond their public methods.

Nothing outside `_core` touches their private attributes; ruff's SLF001 holds that.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset, Info
from jaxdata._core.stream.batches import Batches, Pass
from jaxdata._core.stream.buckets import Edges, bucket_views
from jaxdata._core.stream.plan import Plan
from jaxdata._core.stream.reader import Reader
from jaxdata._core.stream.stream import Stream
from jaxdata._core.threads import default_threads
from jaxdata._core.transforms.map import Mapped
from jaxdata._core.user_source import UserSource
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper


def view_of(dataset: Dataset) -> View:
    """The source, rows and fields behind a dataset."""
    return dataset._view


def dataset_of(view: View, info: Info) -> Dataset:
    """The dataset of a view."""
    return Dataset._of(view, info)


def title_of(dataset: Dataset) -> str:
    """A dataset's name and split, or "" if it has neither."""
    return dataset._title


def passes_of(batches: Batches) -> list[Pass]:
    """Everything that decides the batches of an ordered pass, for each length bucket if any."""
    return batches._passes


def by_bucket(dataset: Dataset, buckets: Edges) -> list[Dataset]:
    """The rows of each length bucket that has any, padded to its lengths."""
    return [Dataset._of(view, dataset.info) for view in bucket_views(dataset._view, buckets)]


def plan_of(stream: Stream) -> Plan:
    """Everything that decides a stream's batches."""
    return stream._plan


def slots_of(stream: Stream) -> np.ndarray:
    """The rows of each batch that the stream's `shard=` chose."""
    return stream._slots


def check_open(stream: Stream) -> None:
    """Raise if the stream is closed."""
    stream._check_open()


def open_reader(stream: Stream, slots: np.ndarray) -> Reader:
    """A reader of the stream's batches that leaves the stream where it is. Close it after use."""
    return Reader(stream._plan, slots, stream._threads, stream._processes)


def helpful_processes(stream: Stream) -> int:
    """How many worker processes to suggest: one per core if threads run Python for each row."""
    plan, cores = stream._plan, default_threads()
    # Image transforms spend their time outside the interpreter lock, up to about eight cores.
    own = hasattr(plan.transform, "for_spec") and getattr(plan.transform, "touches", None)
    transforms = plan.batch_transform or (plan.transform and not (own and cores <= 8))
    helps = not stream._processes and cores > 1 and (transforms or _calls_users_code(plan.view))
    return cores if helps else 0


def _calls_users_code(view: View) -> bool:
    source = view.source
    if view.is_decoded or not isinstance(source, Wrapper | UserSource):
        return False
    if isinstance(source, Mapped | UserSource):
        return True
    return any(map(_calls_users_code, source.inputs(view.rows, view.fields)))


def seek(stream: Stream, step: int) -> None:
    """Make `step` the stream's next one."""
    stream._step = step


def check_state(stream: Stream, state: Mapping[str, Any]) -> None:
    """Raise what `set_state` would, without moving the stream."""
    stream._check_state(state)
