"""Hugging Face datasets. `datasets` finds and downloads them; we read its Arrow files in place."""

import glob
import hashlib
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._core.dataset import Dataset, Info
from jaxdata._core.errors import Location, unknown
from jaxdata._core.fields import Field
from jaxdata._core.source import FileVersion
from jaxdata._io import files
from jaxdata._io.access import check_unchanged
from jaxdata._sources.arrow import values
from jaxdata._sources.arrow.source import ArrowSource
from jaxdata._sources.arrow.table import MemoryTable
from jaxdata._sources.options import ReadOptions
from jaxdata._sources.records.tfrecord import DAMAGED

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def from_huggingface(
    source: Any,
    config: str | None = None,
    *,
    split: str = "train",
    revision: str | None = None,
    spec: Mapping[str, Field] | None = None,
    **read: Any,
) -> Dataset:
    """A Hugging Face dataset, with its class names and images. It needs `jaxdata[huggingface]`.

    Args:
        source: A `datasets.Dataset`, whose selected or shuffled rows are kept, or a `DatasetDict`;
            a folder from `save_to_disk`; a folder of data files; or a name on the Hub.
        config: The dataset's configuration, where it has several.
        split: Which split, where there are several. For a name or a folder of data files, any
            expression that `datasets.load_dataset` takes, such as "train[:10%]".
        revision: A commit, tag or branch on the Hub.
        spec: Fields to declare rather than infer, as for `from_parquet`.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`.
    """
    options = ReadOptions.of(read)
    if not isinstance(split, str):
        raise TypeError(f"split must be one name, got {split!r:.80}. Call once for each split.")
    dataset, split, splits = _resolve(source, config, split, revision)
    if dataset.format["type"] == "custom":
        raise ValueError(
            "The dataset has a transform, which reading its files would pass over. Pass "
            "dataset.with_format(None), and give the function to jaxdata's map."
        )
    table = _Files(dataset.data)
    arrow = ArrowSource(table, dataset.features.to_dict(), spec, options)
    about = dataset.info
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else about.dataset_name
    view = arrow.dataset(options, name or "dataset")._view
    # `datasets` has no public name for the rows that `select` and `shuffle` chose.
    if (chosen := dataset._indices) is not None:
        parts = [values.numbers_of(chunk).astype(np.int64) for chunk in chosen.column(0).chunks]
        view = view.take(np.concatenate([np.empty(0, np.int64), *parts]))
    info = Info(name or "", "", split, about.description, about.citation, about.homepage, splits)
    return Dataset._of(view, info)


def _resolve(
    source: Any, config: str | None, split: str, revision: str | None
) -> tuple[Any, str, dict[str, int]]:
    """The `datasets.Dataset` that the arguments mean, its split, and all splits' sizes."""
    try:
        import datasets
    except ImportError as error:
        raise ImportError(
            "from_huggingface needs the datasets package. Run `pip install 'jaxdata[huggingface]'`."
        ) from error
    if isinstance(source, str | os.PathLike):
        path = os.path.expanduser(source)
        if not _is_saved(path):
            loaded = datasets.load_dataset(path, config, split=split, revision=revision)
            return loaded, split, {k: v.num_examples for k, v in (loaded.info.splits or {}).items()}
        for name in glob.glob(
            os.path.join(glob.escape(path), "**", "data-*.arrow"), recursive=True
        ):
            _check_whole(os.path.abspath(name))
        try:
            source = datasets.load_from_disk(path)
        except (pa.ArrowInvalid, OSError) as error:
            raise _damaged(os.path.abspath(path), error) from None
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
    if split not in ("train", own := str(source.split or "")):
        raise ValueError(f"This is a single dataset, with no split {split!r}. Leave split= out.")
    return source, own, {}


def _is_saved(path: str) -> bool:
    """Whether a folder is one that `save_to_disk` wrote."""
    return any(os.path.isfile(f"{path}/{name}") for name in ("state.json", "dataset_dict.json"))


def _check_whole(path: str) -> None:
    """A stream that is cut between two batches would read as a shorter one."""
    size = os.path.getsize(path)
    if not files.read_range(path, max(0, size - 8), size).endswith((_END_OF_STREAM, b"ARROW1")):
        raise Location(path, path).error(f"the file is truncated. {DAMAGED}")


def _damaged(folder: str, error: Exception) -> Exception:
    """The error of a folder that `datasets` can't open, with the file that it doesn't name."""
    for path in sorted(glob.glob(f"{glob.escape(folder)}/**/data-*.arrow", recursive=True)):
        try:
            pa.ipc.open_stream(pa.memory_map(path)).read_all()
        except (pa.ArrowInvalid, OSError) as fault:
            return Location(path, path).error(f"{fault}. {DAMAGED}")
    return Location(folder, folder).error(f"{error}. Save or download the dataset again.")


class _Files(MemoryTable):
    """A table of `datasets`, which pickles as its files' paths and what was done to them."""

    def __init__(self, data: Any, versions: Sequence[FileVersion] | None = None) -> None:
        super().__init__(data.table)
        self._data = data
        self._blocks = getattr(data, "blocks", [[data]])
        if versions is None:
            paths = [block.path for row in self._blocks for block in row if hasattr(block, "path")]
            # Slices and casts of the same files are other tables.
            steps = hashlib.sha256(pickle.dumps(data)).hexdigest() if paths else None
            found = files.file_versions([files.normalize(path) for path in paths])
            versions = [version._replace(changed=(version.changed, steps)) for version in found]
        self.file_versions = versions

    def __reduce__(self) -> tuple:
        return _reopen, (self.file_versions, pickle.dumps(self._data))

    def locate(self, row: int) -> Location:
        """The file of a row, and its row there."""
        rest = row
        for block, *_ in self._blocks:
            if rest < len(block) and hasattr(block, "path"):
                rest += sum(args[0] for name, args, _ in block.replays if name == "slice")
                return Location(f"{block.path}, row {rest}", block.path, rest)
            if (rest := rest - len(block)) < 0:
                break
        return super().locate(row)


def _reopen(versions: Sequence[FileVersion], data: bytes) -> _Files:
    for version in versions:
        check_unchanged(version)
    return _Files(pickle.loads(data), versions)
