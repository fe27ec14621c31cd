"""Writing a view to stores, here or on workers, so that a killed build carries on.

The manifest is rewritten as rows are added, so an unfinished store is a valid one of its first
rows. Workers only read chunks of rows, which the caller appends in order.
"""

import contextlib
import functools
import pickle
import shutil
import uuid
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxdata._core.cache.store import Store, StoreWriter
from jaxdata._core.errors import DataError, log, writing
from jaxdata._core.fields import CHUNK_BYTES, Batch
from jaxdata._core.fingerprint import batch_digest, evenly_spaced
from jaxdata._core.progress import Progress
from jaxdata._core.rows import in_pieces
from jaxdata._core.view import View
from jaxdata._core.workers.threads import read_ahead

# A slow function with small results must still give every worker its share.
_MIN_CHUNKS = 128
# The jobs under way on a user's executor, whose size is unknown. Each gives a few megabytes.
_MAX_PENDING = 256
_RECHECKED_ROWS = 32
_TITLE_FIELDS = 64


def build_stores(
    view: View,
    folders: Mapping[Path, Sequence[str]],
    title: str,
    executor: Executor | int = 0,
    resumable: bool = False,
) -> None:
    """Write some fields of a view to each folder, in one pass.

    `executor` reads the rows, or that many processes do; with 0, threads. A single store keeps
    what an earlier build got right; several must start empty.
    """
    writers = [_open_writer(view.select(fields), folder) for folder, fields in folders.items()]
    count, done = len(view), writers[0].rows
    rest = view.take(range(done, count), [name for each in folders.values() for name in each])
    chunks = rest.chunks() if executor == 0 else _from_workers(rest, executor, next(iter(folders)))
    with Progress(f"Caching {title}", count, done=done) as progress, contextlib.closing(chunks):
        for batch in chunks:
            for writer, fields in zip(writers, folders.values(), strict=True):
                writer.append(batch)
                # A manifest lets a killed build carry on, but costs a few calls to the system.
                if resumable or writer.rows == count:
                    writer.finish(f"{title}: {', '.join(fields[:_TITLE_FIELDS])}")
            progress.advance(len(batch[rest.fields[0]]))
    if not count:
        writers[0].finish(title)


def _open_writer(view: View, folder: Path) -> StoreWriter:
    """A writer that goes on with the store in a folder, if a sample of its rows are the view's."""
    try:
        store = Store(folder, unfinished=True)
    except DataError:
        pass
    else:
        rows = evenly_spaced(len(store), _RECHECKED_ROWS)
        alike = [*store.spec.items()] == [*view.spec.items()]
        if alike and batch_digest(store.read(rows, view.fields)) == batch_digest(view.read(rows)):
            log.info(f"Carrying on with {len(store):,} of {len(view):,} rows in {folder}.")
            return StoreWriter(folder, view.spec, identified=False, after=store)
    with writing(folder):
        shutil.rmtree(folder)
        folder.mkdir()
    return StoreWriter(folder, view.spec, identified=False)


def _from_workers(view: View, executor: Any, folder: Path) -> Generator[Batch, None, None]:
    """Every row in order, in chunks. The view travels once, not with every job."""
    from jaxdata._core.workers.processes import Workers

    count, depth, read = len(view), _MAX_PENDING, view.read
    size = max(1, min(count // _MIN_CHUNKS, CHUNK_BYTES // view.row_size()))
    with contextlib.ExitStack() as stack:
        if isinstance(executor, int):
            executor, depth = stack.enter_context(Workers(executor)), 2 * executor
            executor.share(view)
        elif not isinstance(executor, ThreadPoolExecutor):
            import cloudpickle

            # The name is this build's own, as workers remember the view by it.
            file = folder / f"{uuid.uuid4().hex}.pickle"
            stack.callback(file.unlink, missing_ok=True)
            with writing(file):
                file.write_bytes(cloudpickle.dumps(view))
            read = functools.partial(_read_pickled, file)
        submit = functools.partial(executor.submit, read)
        yield from read_ahead(submit, in_pieces(range(count), size), depth)


def _read_pickled(file: Path, rows: range) -> Batch:
    return _load_view(file).read(rows)


@functools.lru_cache(maxsize=1)
def _load_view(file: Path) -> View:
    if not file.exists():
        raise FileNotFoundError(
            f"This worker can't see {file}. The executor's workers must share the cache's "
            "folder, under the same path."
        )
    return pickle.loads(file.read_bytes())
