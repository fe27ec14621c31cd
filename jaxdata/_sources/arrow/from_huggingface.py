"""Hugging Face datasets. `datasets` finds and downloads them; we read its Arrow files in place."""

import hashlib
import json
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset, Info
from jaxdata._core.errors import Location, needs_extra, unknown
from jaxdata._core.fields import Field
from jaxdata._core.rows import Rows, by_part, pick
from jaxdata._core.source import FileVersion
from jaxdata._io import files
from jaxdata._io.access import check_unchanged, parsing, read_range, versions_of
from jaxdata._sources.arrow import values
from jaxdata._sources.arrow.table import InPlaceSource
from jaxdata._sources.options import ReadOptions

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class _DefaultSplit(str):
    """Tells a call that names no split from one that asks for "train"."""


def from_huggingface(
    source: Any,
    config: str | None = None,
    *,
    split: str = _DefaultSplit("train"),
    revision: str | None = None,
    spec: Mapping[str, Field] | None = None,
    **read: Any,
) -> Dataset:
    """A Hugging Face dataset, with its class names and images. It needs `jaxdata[huggingface]`.

    Args:
        source: A `datasets.Dataset`, whose selected or shuffled rows are kept, or a `DatasetDict`;
            a local folder from `save_to_disk`; a folder of data files; or a name on the Hub.
        config: The dataset's configuration, where it has several.
        split: Which split, where there are several. For a name or a folder of data files, any
            expression that `datasets.load_dataset` takes, such as "train[:10%]".
        revision: A commit, tag or branch on the Hub.
        spec: Fields to declare rather than infer, as for `from_parquet`.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`. Sounds and
            videos stay bytes, unless `spec=` gives them that kind, or `sample_rate=` asks for
            the sounds, in mono at that rate.

    `datasets` finds, downloads and prepares the data, and its Arrow files are read in place, with
    the types of `from_parquet`. They have no checksums, so damage that still decodes goes
    unnoticed. A Dataset's format is ignored; one with a transform is refused, as is a streaming
    dataset. For a single split leave `split` out, since naming another than its own raises.

    Example:
        >>> import datasets
        >>> pets = datasets.Dataset.from_dict({"kg": [4.0, 30.0], "label": [0, 1]})
        >>> pets = pets.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
        >>> jd.from_huggingface(pets).spec["label"].names
        ('cat', 'dog')
    """
    options = ReadOptions.of(read, spec, sounds=True)
    if not isinstance(split, str):
        raise TypeError(f"split must be one name, got {split!r:.80}. Call once for each split.")
    dataset, split, splits = _resolve(source, config, split, revision)
    if dataset.format["type"] == "custom":
        raise ValueError(
            "The dataset has a transform, which reading its files would pass over. Pass "
            "dataset.with_format(None), and give the function to jaxdata's map."
        )
    about = dataset.info
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else about.dataset_name
    view = options.view(_HuggingFaceSource(dataset, options), name or "dataset")
    # `datasets` has no public name for the rows that `select` and `shuffle` chose.
    if dataset._indices is not None:
        chosen = values.numbers_of(dataset._indices.column(0).combine_chunks())
        view = view.take(chosen.astype(np.int64))
    info = Info(name or "", "", split, about.description, about.citation, about.homepage, splits)
    return Dataset._of(view, info)


def _resolve(
    source: Any, config: str | None, split: str, revision: str | None
) -> tuple[Any, str, dict[str, int]]:
    """The `datasets.Dataset` that the arguments mean, its split, and all splits' sizes."""
    with needs_extra("huggingface"):
        import datasets
    asked, split = split, split[:]
    if isinstance(source, str | os.PathLike):
        path = os.path.expanduser(source)
        if files.is_remote(path):
            raise ValueError(
                f"{files.normalize(path)} is remote, but Arrow files are mapped. Copy the folder "
                "to a local disk, or read Parquet files with from_parquet."
            )
        source = _open_saved(Path(path).absolute())
        if source is None:
            loaded = datasets.load_dataset(path, config, split=split, revision=revision)
            return loaded, split, {k: v.num_examples for k, v in (loaded.info.splits or {}).items()}
    if config is not None or revision is not None:
        raise ValueError("config= and revision= are for a Hub name or data files. Leave them out.")
    if isinstance(source, datasets.DatasetDict):
        if split not in source:
            raise ValueError(unknown("split", split, source))
        return source[split], split, dict(source.num_rows)
    if not isinstance(source, datasets.Dataset):
        raise TypeError(
            f"from_huggingface needs a datasets.Dataset, a folder or a name, got "
            f"{type(source).__name__}. Load a streaming dataset without streaming=True."
        )
    own = str(source.split or "")
    if type(asked) is not _DefaultSplit and split not in (own, own.partition("[")[0] or "train"):
        raise ValueError(f"This is a single dataset, with no split {split!r}. Leave split= out.")
    return source, own, {}


def _open_saved(folder: Path) -> Any:
    """What `save_to_disk` wrote to a folder, or None.

    `load_from_disk` fails on an empty split and on the format of a library that isn't installed,
    and doesn't name a damaged file.
    """
    import datasets

    listed = folder / "dataset_dict.json"
    if listed.is_file():
        splits = json.loads(listed.read_bytes())["splits"]
        return datasets.DatasetDict({name: _open_split(folder / name) for name in splits})
    return _open_split(folder) if (folder / "state.json").is_file() else None


def _open_split(folder: Path) -> Any:
    import datasets

    state = json.loads((folder / "state.json").read_bytes())
    info, tables = datasets.DatasetInfo.from_directory(str(folder)), []
    for version in versions_of([str(folder / each["filename"]) for each in state["_data_files"]]):
        path, size = version[:2]
        with parsing(Location.of(path)):
            # A stream that is cut between two batches would read as a shorter one.
            if read_range(version, max(0, size - 8), size) != _END_OF_STREAM:
                raise OSError("the file is truncated")
            tables.append(datasets.table.MemoryMappedTable.from_file(path))
    table = (
        datasets.table.concat_tables(tables) if tables else info.features.arrow_schema.empty_table()
    )
    # The parts that `train_test_split` makes both keep the name of the whole.
    split = folder.name if folder.with_name("dataset_dict.json").is_file() else state["_split"]
    return datasets.Dataset(table, info, split, fingerprint=state["_fingerprint"])


class _HuggingFaceSource(InPlaceSource):
    """A table of `datasets`, which pickles as its files' paths and what was done to them."""

    def __init__(self, dataset: Any, options: ReadOptions) -> None:
        data = dataset.data
        self._blocks = getattr(data, "blocks", [[data]])
        paths = [block.path for row in self._blocks for block in row if hasattr(block, "path")]
        if paths:
            # Slices and casts of the same files are other tables.
            steps = hashlib.sha256(pickle.dumps(data)).hexdigest()
            versions = versions_of([*map(files.normalize, paths)])
            self.file_versions = [each._replace(changed=(each.changed, steps)) for each in versions]
            self.cacheable = True
        super().__init__(data, dataset.features.to_dict(), options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for version in self.file_versions:
            check_unchanged(version)

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        found: list[tuple[Any, Rows]] = []
        for i, own in by_part(rows, np.cumsum([0, *(len(row[0]) for row in self._blocks)])):
            block = self._blocks[i][0]
            if hasattr(block, "path"):
                first = sum(args[0] for name, args, _ in block.replays if name == "slice")
                found.append((files.file_version(block.path), pick(range(first, sys.maxsize), own)))
            else:
                found.append((id(block), own))
        return found

    def locate(self, row: int) -> Location:
        for file, (record,) in self.origins(range(row, row + 1)):
            if isinstance(file, FileVersion):
                return Location(f"{file.path}, row {record}", file.path, record)
        return super().locate(row)
