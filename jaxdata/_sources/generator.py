"""Any finite Python iterable as a Dataset, by way of a store on disk."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from jaxdata._core.arrays import check_names
from jaxdata._core.cache.folder import local_folder, own_store
from jaxdata._core.cache.store import StoreWriter
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, Location, listing, naming_full_disk
from jaxdata._core.fields import (
    Batch,
    Field,
    check_fields,
    describe,
    in_chunks,
    widen,
)
from jaxdata._core.progress import Progress
from jaxdata._core.results import as_example, conform_column


def _spool(
    items: Iterable[Any], file: IO[bytes], declared: Mapping[str, Field]
) -> dict[str, Field]:
    """Write the items out, and return fields that hold them all: only the end can tell those."""
    spec: dict[str, Field] = {}
    seen: dict[str, Any] = {}
    with Progress("Running the generator") as progress:
        for row, item in enumerate(items):
            example = as_example(item, f"Generator item {row}")
            if not row:
                check_names(example)
                check_fields(declared or example, example)
            elif example.keys() != spec.keys():
                raise DataError(
                    f"Generator item {row} has the fields {listing(example)}, but the first had "
                    f"{listing(spec)}. Yield the same fields each time."
                )
            for name, value in example.items():
                form = value.shape, value.dtype
                if seen.get(name) == form and value.dtype != object:
                    continue
                seen[name] = form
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
    return spec


def _unspool(file: IO[bytes]) -> Iterator[Batch]:
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)


def _write(items: Iterable[Any], folder: Path, declared: Mapping[str, Field]) -> None:
    # The spool has no name, so nothing but this process's own pickles is ever loaded.
    with naming_full_disk(folder), tempfile.TemporaryFile(dir=folder) as file:
        spec = _spool(items, file, declared)
        writer, done = StoreWriter(folder, spec), 0
        for chunk in in_chunks(_unspool(file)):
            writer.append({name: _column(chunk, name, field, done) for name, field in spec.items()})
            done += len(chunk)
    writer.finish("generator")


def _column(chunk: list[Batch], name: str, field: Field, done: int) -> Any:
    values = [example[name] for example in chunk]
    advice = "Yield one dtype for each field, or correct spec=."
    return conform_column(
        values, field, lambda i: Location(f"Generator item {done + i}, field {name!r}"), advice
    )


def from_generator(
    make_iterable: Callable[[], Iterable[Any]] | Iterable[Any],
    *,
    path: str | os.PathLike[str] | None = None,
    spec: Mapping[str, Field] | None = None,
) -> Dataset:
    """Run a finite generator once, to disk, in bounded memory.

    Args:
        make_iterable: A function that returns the iterable, or the iterable itself. Items are
            dicts, or `(X, y)` pairs. Lengths that differ make a variable-length field.
        path: A folder that keeps the result: while it is there the generator is not run again, so
            delete it when the generator changes. Without it the rows go with the dataset.
        spec: Fields to declare rather than infer, such as a label with class names.
    """
    if not callable(make_iterable) and not isinstance(make_iterable, Iterable):
        raise TypeError(
            f"from_generator needs a function or an iterable, got {make_iterable!r:.80}."
        )

    def build(folder: Path) -> None:
        _write(make_iterable() if callable(make_iterable) else make_iterable, folder, spec or {})

    return Dataset(own_store(local_folder(path), "generated", build))
