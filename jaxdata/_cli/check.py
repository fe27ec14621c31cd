"""Opening TFRecord files for `jaxdata inspect`, though some of them are damaged or absent."""

from contextlib import suppress
from os.path import basename, dirname

import numpy as np

from jaxdata._cli.source import Loader
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, FileAccessError
from jaxdata._core.transforms.drop_damaged import Damage
from jaxdata._io import files
from jaxdata._io.names import has_count
from jaxdata._io.paths import find_files


def open_readable_files(loader: Loader) -> tuple[Dataset | None, list[Damage]]:
    """The dataset of the files that can be opened, if any can, and the faults of the others."""
    from jaxdata._sources.records.from_tfrecords import FORMAT

    try:
        paths, damage = [file.path for file in find_files(loader.path, FORMAT).versions], []
    except FileAccessError as error:
        missing = str(error.path)
        if not has_count(missing):
            raise
        folder, damage = dirname(missing), [Damage(None, None, missing, str(error))]
        pattern = "*-of-*" if files.is_dir(loader.path) else basename(loader.path)
        paths = [files.join(folder, name) for name in sorted(files.glob(folder, pattern))]
        if not paths:
            raise
    while paths:
        try:
            return loader.open(paths, cache=False), damage
        except DataError as error:
            # Without a record, the fault is not in one file's content: two may disagree.
            if error.path not in paths or error.record is None:
                raise
            paths.remove(error.path)
            damage += _failed_checksums(error.path) or [Damage(None, None, error.path, str(error))]
    return None, damage


def _failed_checksums(path: str) -> list[Damage]:
    """The records of a file that fail their checksums. This needs no schema."""
    from jaxdata._sources.records.containers import open_records

    damage = []
    with suppress(DataError):  # the records can't be told apart
        records = open_records([path])
        for row in range(len(records)):
            try:
                records.read_rows(np.array([row]))
            except DataError as error:
                damage.append(Damage(None, 1, str(records.locate(row)), str(error)))
    return damage
