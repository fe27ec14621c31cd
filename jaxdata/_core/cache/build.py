"""Building the store of `Dataset.cache`, here or on workers, so that a killed build carries on.

The manifest is rewritten as rows are added, so an unfinished store is a valid one of its first
rows. A worker writes its chunk as a store of its own, which the caller appends and deletes.
"""

import collections
import contextlib
import functools
import pickle
import shutil
import uuid
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

from jaxdata._core.cache.folder import CHUNKS
from jaxdata._core.cache.store import MANIFEST, Store, StoreWriter
from jaxdata._core.errors import DataError, log, writing
from jaxdata._core.fingerprint import batch_digest, evenly_spaced
from jaxdata._core.progress import Progress
from jaxdata._core.view import View
from jaxdata._core.workers.processes import Workers

# A slow function with small results must still give every worker its share.
_MIN_CHUNKS = 128
_MAX_CHUNK_BYTES = 64 << 20
_MAX_PENDING = 1024
_RECHECKED_ROWS = 32
_RECHECKED_ROWS_PER_CHUNK = 2


def build_store(view: View, folder: Path, title: str, executor: Executor | int) -> None:
    """Write a view to a store in `folder`, keeping what an earlier build got right.

    `executor` reads the rows, or that many processes do; with 0, threads.
    """
    done = _recheck(folder, view, _RECHECKED_ROWS)
    if done is None and (folder / MANIFEST).exists():
        log.info("The unfinished cache in %s is of other results; starting afresh.", folder)
        shutil.rmtree(folder / CHUNKS, ignore_errors=True)
    if done is None:
        for file in filter(Path.is_file, list(folder.iterdir())):
            file.unlink()
    writer = StoreWriter(folder, view.spec, identified=False)
    if done is not None:
        writer.carry_on(done)
        log.warning(
            "Carrying on with %s of %s rows in %s. If the function now gives other results for "
            "any of them, stop and pass a new version=.",
            *(f"{len(rows):,}" for rows in (done, view.rows)),
            folder,
        )
    progress = Progress(f"Caching {title}", len(view.rows), done=writer.rows)
    title = f"{title}: {', '.join(view.fields[:64])}"
    with progress, contextlib.ExitStack() as stack:
        if executor and isinstance(executor, int):
            executor = stack.enter_context(Workers(executor))
        parts = (
            view.take(range(writer.rows, len(view.rows))).chunks()
            if isinstance(executor, int)
            else _from_workers(view, writer.rows, folder / CHUNKS, executor)
        )
        for part in stack.enter_context(contextlib.closing(parts)):
            before = writer.rows
            writer.extend(part) if isinstance(part, Store) else writer.append(part)
            writer.finish(title)
            progress.advance(writer.rows - before)
    if not writer.rows:
        writer.finish(title)
    shutil.rmtree(folder / CHUNKS, ignore_errors=True)


def _recheck(folder: Path, view: View, count: int) -> Store | None:
    """The unfinished store in a folder, if a sample of its rows are the view's first rows."""
    try:
        store = Store(folder, unfinished=True)
    except DataError:
        return None
    if list(store.spec.items()) != list(view.spec.items()) or len(store) > len(view.rows):
        return None
    rows = evenly_spaced(len(store), count)
    same = batch_digest(store.read(rows, view.fields)) == batch_digest(view.read(rows))
    return store if same else None


def _from_workers(
    view: View, first: int, folder: Path, executor: Executor
) -> Generator[Store, None, None]:
    """The stores of the rows from `first` on, in order. Each is deleted once it has been used."""
    with writing(folder):
        folder.mkdir(exist_ok=True)
    # Names are this build's own, since the workers of a killed one may still be writing.
    build = uuid.uuid4().hex
    left_over = {path.parent.suffix: path.parent for path in folder.glob(f"*/{MANIFEST}")}
    submit = _submitter(view, executor, folder / f"{build}.pickle")
    pending: collections.deque[tuple[Path, Future | None]] = collections.deque()

    def oldest() -> Iterator[Store]:
        path, future = pending.popleft()
        if future is not None:
            future.result()
        if not (path / MANIFEST).exists():
            raise FileNotFoundError(
                f"A worker wrote {path}, but it is not there. The executor's workers must share "
                "the cache's folder, under the same path."
            )
        yield Store(path)
        shutil.rmtree(path, ignore_errors=True)

    try:
        for rows in _chunks(view, first):
            suffix = f".{rows.start}-{rows.stop}"
            old = left_over.get(suffix)
            if old and _recheck(old, view.take(rows), _RECHECKED_ROWS_PER_CHUNK) is not None:
                pending.append((old, None))
            else:
                path = folder / f"{build}{suffix}"
                pending.append((path, submit(rows, path)))
            if len(pending) > _MAX_PENDING:
                yield from oldest()
        while pending:
            yield from oldest()
    finally:
        for _, future in pending:
            if future is not None:
                future.cancel()
        (folder / f"{build}.pickle").unlink(missing_ok=True)


def _chunks(view: View, first: int) -> Iterator[range]:
    """Rows from `first` on, cut where any build of this view cuts them."""
    count = len(view.rows)
    size = max(1, min(count // _MIN_CHUNKS, _MAX_CHUNK_BYTES // view.row_size()))
    for start in range(first - first % size, count, size):
        if rows := range(max(start, first), min(start + size, count)):
            yield rows


def _submitter(view: View, executor: Executor, file: Path) -> Callable[[range, Path], Future]:
    """A function that has a chunk written. The view travels once, not with every job."""
    if isinstance(executor, Workers):
        executor.share(view)
    if isinstance(executor, Workers | ThreadPoolExecutor):
        return lambda rows, path: executor.submit(_write_chunk, view, rows, path)
    import cloudpickle

    with writing(file), open(file, "wb") as opened:
        cloudpickle.dump(view, opened)
    return lambda rows, path: executor.submit(_write_chunk, file, rows, path)


@functools.lru_cache(maxsize=1)
def _load_view(file: Path) -> View:
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        raise FileNotFoundError(
            f"This worker can't see {file}. The executor's workers must share the cache's "
            "folder, under the same path."
        ) from None
    return pickle.loads(data)


def _write_chunk(view: View | Path, rows: range, folder: Path) -> None:
    chunk = (_load_view(view) if isinstance(view, Path) else view).take(rows)
    with writing(folder):
        folder.mkdir(exist_ok=True)
    # An executor may run a job again after it has lost a worker.
    for file in list(folder.iterdir()):
        file.unlink()
    writer = StoreWriter(folder, chunk.spec, identified=False)
    for batch in chunk.map_chunks(chunk.read, threaded=False):
        writer.append(batch)
    writer.finish("a chunk")
