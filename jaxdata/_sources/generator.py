"""Any finite Python iterable as a Dataset, by way of a store on disk."""

import functools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from jaxdata._core.arrays import check_names
from jaxdata._core.cache.folder import local_folder, open_store, own_store
from jaxdata._core.cache.store import StoreWriter
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, Location, StrPath, listing, naming_full_disk
from jaxdata._core.fields import (
    Field,
    Spec,
    batch_bytes,
    check_fields,
    check_spec,
    describe,
    in_chunks,
    widen,
)
from jaxdata._core.fingerprint import spec_digest
from jaxdata._core.identity.entries import kept_store
from jaxdata._core.progress import Progress
from jaxdata._core.results import as_example, collate_results

_ADVICE = "Yield one dtype for each field, or correct spec=."


def _spool(items: Iterable[Any], file: IO[bytes], declared: Spec) -> tuple[Spec, int]:
    """Write the items out, and return fields that hold them all, and their number."""
    spec: dict[str, Field] = {}
    with Progress("Running the generator") as progress:
        for row, item in enumerate(items):
            example = as_example(item, f"Generator item {row}", declared)
            if not row:
                check_names(example)
                check_fields(declared or example, example)
            elif example.keys() != spec.keys():
                raise DataError(
                    f"Generator item {row} has the fields {listing(example)}, but the first had "
                    f"{listing(spec)}. Yield the same fields each time."
                )
            for name, value in example.items():
                try:
                    field = declared.get(name) or describe(value)
                    spec[name] = widen(spec[name], field) if row else field
                except TypeError as error:
                    raise DataError(
                        f"Generator item {row}, field {name!r}: {error}. Correct the generator."
                    ) from None
            pickle.dump(example, file)
            progress.advance()
    if not spec:
        raise ValueError("The generator gave no examples. Check that it isn't already used up.")
    return spec, row + 1


def _write(make_iterable: Any, declared: Spec, folders: list[Path]) -> None:
    (folder,) = folders
    items = make_iterable() if callable(make_iterable) else make_iterable
    # The spool has no name, so nothing but this process's own pickles is ever loaded.
    with naming_full_disk(folder), tempfile.TemporaryFile(dir=folder) as file:
        spec, count = _spool(items, file, declared)
        writer = StoreWriter(folder, spec)

        def locate(i: int) -> Location:
            return Location(f"Generator item {writer.rows + i}")

        file.seek(0)
        for chunk in in_chunks((pickle.load(file) for _ in range(count)), batch_bytes):
            writer.append(
                collate_results(chunk, spec, list(spec), locate, "the generator", _ADVICE)
            )
    writer.finish("generator")


def from_generator(
    make_iterable: Callable[[], Iterable[Any]] | Iterable[Any],
    *,
    path: StrPath | None = None,
    spec: Mapping[str, Field] | None = None,
    version: str | int | None = None,
) -> Dataset:
    """Run a finite generator once, to disk, in bounded memory.

    Args:
        make_iterable: A function that returns the iterable, or the iterable itself. Items are
            dicts, or `(X, y)` pairs. Lengths that differ make a variable-length field.
        path: A folder that keeps the result: the generator runs again only when its code, or a
            value that it reads, has changed. Without it the rows go with the dataset.
        spec: Fields to declare rather than infer, such as a label with class names.
        version: With `path`, your name for what the generator gives. It stands in for the
            function's digest, so change it when the rows change, as with a file that it opens.

    It needs twice its output on disk while it runs. `lambda: tfds.as_numpy(pipeline)` brings in any
    finite tf.data pipeline. With `path`, a generator object, as opposed to its function, requires a
    `version`.

    Example:
        >>> jd.from_generator({"tokens": range(n)} for n in (3, 1, 2))
        Dataset(3 rows; tokens: int64[?])
    """
    if not callable(make_iterable) and not isinstance(make_iterable, Iterable):
        raise TypeError(
            f"from_generator needs a function or an iterable, got {make_iterable!r:.80}."
        )

    folder, declared = local_folder(path), check_spec(spec or {})
    build = functools.partial(_write, make_iterable, declared)
    if folder is None:
        return Dataset(own_store(None, "generated", build))
    parts = [
        ("the generator", make_iterable) if version is None else ("version=", version),
        ("spec=", spec_digest(declared)),
    ]
    return Dataset(kept_store(folder, "generated", parts, open_store(folder / "generated"), build))
