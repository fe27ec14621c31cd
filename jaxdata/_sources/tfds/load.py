"""`load` and `from_tfds_dir`: TFDS datasets, read without TensorFlow or TFDS."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, overload

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, StrPath, differing, listing
from jaxdata._core.transforms.concat import concatenate
from jaxdata._core.view import View
from jaxdata._images.infer import MASK_NAME
from jaxdata._io import files
from jaxdata._sources.options import ReadOptions
from jaxdata._sources.records.example_source import ExampleSource
from jaxdata._sources.tfds.folder import Prepared
from jaxdata._sources.tfds.parquet import ParquetExamples
from jaxdata._sources.tfds.preparing import download_mode, ensure_prepared
from jaxdata._sources.tfds.request import Request
from jaxdata._sources.tfds.splits import resolve
from jaxdata._sources.tfds.unsupported import decoded_by_tfds, why_unsupported

# What to write in place of the keywords of `tfds.load` and `tfds.data_source`.
_TFDS_KEYWORDS = {
    "as_supervised": "Rows are dicts, and ds.info.supervised_keys names the input and the target",
    "with_info": "The dataset has it, as ds.info and ds.spec",
    "batch_size": "Call ds.stream(32) or ds.batches(32), or ds.to_arrays() for all rows at once",
    "shuffle_files": "ds.stream(32, seed=0) shuffles all the rows",
    "read_config": "ds.stream takes the seed, the shuffle, the shard and the number of threads",
    "decoders": "Choose features with fields=, resize with image_size=, or call ds.map",
    "deserialize_method": "Rows are always decoded; choose features with fields=",
    "as_dataset_kwargs": "Choose features with fields=, and batches with ds.stream",
    "builder_kwargs": 'Name the config and version, as in "glue/cola:2.0.0", or pass a builder',
    "download_and_prepare_kwargs": "Pass its download_config to load itself",
    "file_format": "Prepared files are read in their own format; to choose it, pass a builder",
    "try_gcs": 'For TFDS\'s public copies, pass data_dir="gs://tfds-data/datasets"',
}


class _SplitObject(Protocol):
    def to_absolute(self, split_infos: Any) -> Any: ...


Split = str | _SplitObject
Splits = list | tuple


@overload
def load(name: Any, *, split: Split = ..., **options: Any) -> Dataset: ...
@overload
def load(name: Any, *, split: Splits, **options: Any) -> list[Dataset]: ...
def load(
    name: Any,
    *,
    split: Split | Splits = "train",
    data_dir: StrPath | None = None,
    download: bool = True,
    download_config: Any = None,
    **read: Any,
) -> Dataset | list[Dataset]:
    """Open a TensorFlow Datasets dataset, having TFDS download and prepare it if need be.

    Preparing happens once, in a child process, so TensorFlow never enters this one.

    Args:
        name: `name[/config][:version]`, or a TFDS builder class or instance. "digits" is
            scikit-learn's 8x8 digits, and needs no network.
        split: An expression such as "train[:80%]+test", a TFDS split object, or a list of them.
        data_dir: Where datasets are kept, locally or at gs:// or s3://. The default is
            `TFDS_DATA_DIR`, or else ~/tensorflow_datasets; then the folders given to
            `tfds.core.add_data_dir` are searched too.
        download: If false, a dataset that isn't prepared raises FileNotFoundError.
        download_config: A `tfds.download.DownloadConfig` to prepare with, for `manual_dir`,
            `download_mode` or Beam options.
        **read: `fields` to keep, `image_size` as (height, width), `fast_decode` to decode far
            larger JPEGs at a reduced scale, and `cache`: "auto", True or False.

    Returns:
        A Dataset in file order, or a list of them for a list of splits.

    Raises:
        ValueError: The dataset, config, version or split is unknown.
        ConnectionError: The download failed.
        DataError: The prepared files are damaged.

    Names:
        - "mnist" is the highest prepared version, in the default config that TFDS recorded, even if
          the catalogue has a newer one. "mnist:3.*.*" is the highest that matches.
        - A builder class, or the name of one that your code has defined, means its own `VERSION`
          and default config. Raise `VERSION` to prepare anew.
        - A builder instance is opened in its own folder and file format. One from
          `tfds.builder_from_directories` gives each split's rows from all the folders in order;
          their features and class names must agree.
        - A name with arguments, such as "mine/size=3", starts TFDS on each call to find its folder.

    Splits:
        "train[100:200]" and "train[-100:]" count rows, "train[10:12.5%]" rounds as TFDS does, and
        "train[1:3shard]" takes whole shards. "train[:80%]+test" and "all" join in the order
        written, keeping duplicates. `tfds.Split`, `ReadInstruction` and the items of
        `tfds.even_splits` work too. A slice outside the split raises; a split without rows is an
        empty dataset.

        Rows follow file order, as in `tfds.data_source`. `tfds.load` yields the same rows, but
        interleaves shards unless given `ReadConfig(interleave_cycle_length=1)`.

    Features:
        Values equal those of TFDS's TensorFlow decoder, JPEG pixels included, except that masks
        keep their ids. Nested names are joined with "/".

        Tensor, Scalar      the declared shape and dtype, in any encoding
        ClassLabel          int64 with `names`; -1 is no label
        Text, Translation   bytes, a field for each language; a missing text is b""
        Image               (height, width, channels), of kind "image"
        LabeledImage        kind "mask", as are images and videos with use_colormap=True
        Video, Audio        (frames, height, width, channels); the samples
        BBoxFeature         four floats, with `box_format`
        Sequence, Dataset   a leading axis on each field inside; nested ones, and items whose
                            shape may vary, give object arrays of arrays
        optional=True       a missing value is the dtype's minimum, False or b""

    What TFDS decodes:
        TFRecord, ArrayRecord and Parquet shards are read directly. For custom feature classes,
        lazily decoded audio and Riegeli files, TFDS decodes each split once in a child process, and
        the log says why. The whole split then goes into the cache folder, whatever `cache` says.
        Leaving such features out with `fields` avoids that, except with Parquet.

        No class is imported because features.json names it, so import a custom feature's module
        first. The split is decoded anew when the code of those classes changes, and in every run if
        that code holds something that can't be pickled.

        A saved state knows a Parquet split by its decoded rows. The first takes one pass, and room
        for the rows in the temporary folder; the result is kept in the cache.

    Preparing:
        - A builder may live in a package, a script or a notebook. It is pickled with the globals
          that it uses, so open files and connections inside its methods.
        - The child sees no GPU. It ends when the parent does, and removes its unfinished folder. If
          the builder raises or dies, the RuntimeError has the child's output as a note.
        - Processes that share a `data_dir` prepare once; the others wait on a file lock.
        - A download is tried up to four times. A wrong checksum raises DataError. Files that must
          be fetched by hand go in `<data_dir>/downloads/manual`.
        - A `download_mode` of REUSE_CACHE_IF_EXISTS or FORCE_REDOWNLOAD prepares again on each
          call. The earlier version stays until then, so there must be room for both.
          UPDATE_DATASET_INFO needs a local `data_dir`.
        - For a remote `data_dir`, the dataset is prepared in the cache folder and uploaded,
          dataset_info.json last. Give `manual_dir` in `download_config`. The lock covers only
          processes that share that cache folder, so prepare from one host first.

    Damage:
        A missing shard, a short local TFRecord shard and damaged metadata raise on opening. Other
        damage raises when the record is read.

    Example:
        >>> train, test = jd.load("digits", split=["train", "test"])
        >>> len(train), len(test), train[0]["image"].shape
        (1442, 355, (8, 8, 1))
    """
    options = _check_arguments(split, read)
    request = Request(name, data_dir)
    if folders := request.folders_by_split():
        download_mode(request, download, download_config)
        return _open(_splits_of_folders(folders, request), split, options, None)
    folder = ensure_prepared(request, download, download_config)
    return _open(_splits_of_folder(folder), split, options, request.builder)


@overload
def from_tfds_dir(path: StrPath, *, split: Split = ..., **read: Any) -> Dataset: ...
@overload
def from_tfds_dir(path: StrPath, *, split: Splits, **read: Any) -> list[Dataset]: ...
def from_tfds_dir(
    path: StrPath, *, split: Split | Splits = "train", **read: Any
) -> Dataset | list[Dataset]:
    """Open a prepared TFDS dataset by its folder, without the code that built it.

    Args:
        path: The folder that holds dataset_info.json, locally or at gs:// or s3://.
        split: An expression such as "train[:80%]+test", a TFDS split object, or a list of them.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`.

    Returns:
        A Dataset in file order, or a list of them for a list of splits.

    Example:
        >>> import os
        >>> _ = jd.load("digits")  # prepares it, if need be
        >>> root = os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
        >>> len(jd.from_tfds_dir(f"{root}/digits/1.0.0", split="test[:100]"))
        100
    """
    options = _check_arguments(split, read)
    return _open(_splits_of_folder(files.normalize(path)), split, options, None)


def _as_list(split: Any) -> Sequence[Any]:
    return split if isinstance(split, list | tuple) else [split]


def _check_arguments(split: Any, read: dict[str, Any]) -> ReadOptions:
    for each in _as_list(split):
        if not isinstance(each, str) and not hasattr(each, "to_absolute"):
            raise TypeError(
                f"split must be a string like 'train', a TFDS split or a list of them, "
                f"got {each!r}."
            )
    for name in read:
        if name in _TFDS_KEYWORDS:
            raise TypeError(
                f"There is no read option {name!r}, which is TFDS's. {_TFDS_KEYWORDS[name]}."
            )
    return ReadOptions.of(read)


def _splits_of_folder(folder: str) -> dict[str, list[Prepared]]:
    """The splits of a dataset that lies in one folder."""
    prepared = Prepared(folder)
    return {name: [prepared] for name in prepared.splits}


def _splits_of_folders(
    folders: Mapping[str, list[str]], request: Request
) -> dict[str, list[Prepared]]:
    """The splits of a dataset that lies in several folders, whose features must agree."""
    paths = [files.normalize(request.builder.data_dir), *sorted(set().union(*folders.values()))]
    opened = {path: Prepared(path) for path in dict.fromkeys(paths)}
    first = opened[paths[0]]
    for other in opened.values():
        features = (each.features.spec | each.features.foreign for each in (first, other))
        if changed := differing(*features):
            raise DataError(
                f"The folders {first.folder} and {other.folder} differ in the features or class "
                f"names of {listing(changed)}. Read each with jaxdata.from_tfds_dir.",
                path=other.folder,
            )
    # TFDS keeps these splits in the order of a set, which changes from run to run.
    names = dict.fromkeys(name for each in opened.values() for name in each.splits)
    return {name: [opened[path] for path in folders[name]] for name in names if name in folders}


def _open(
    parts: Mapping[str, list[Prepared]], split: Any, options: ReadOptions, builder: Any
) -> Dataset | list[Dataset]:
    """Open splits, given the folders in which each lies."""
    lengths = {
        name: [length for prepared in each for length in prepared.splits[name].lengths]
        for name, each in parts.items()
    }
    sizes = {name: sum(each) for name, each in lengths.items()}
    info = next(iter(parts.values()))[0].info

    @functools.cache
    def whole(name: str) -> View:
        return concatenate([_view(prepared, name, options, builder) for prepared in parts[name]])

    datasets = []
    for each in _as_list(split):
        plan = resolve(each, lengths)
        view = concatenate([whole(name).take(rows) for name, rows in plan])
        spelled = "+".join(f"{name}[{rows.start}:{rows.stop}]" for name, rows in plan)
        text = str(each) if isinstance(each, str) else spelled
        datasets.append(Dataset._of(view, dataclasses.replace(info, splits=sizes, split=text)))
    return datasets if isinstance(split, list | tuple) else datasets[0]


def _view(prepared: Prepared, split: str, options: ReadOptions, builder: Any) -> View:
    """All rows of a split."""
    title = f"{prepared.info.name} {split}"
    if reason := why_unsupported(prepared, options.fields):
        store = decoded_by_tfds(prepared, split, options.image_size, builder, reason)
        return options.view(store, title)
    kind = ParquetExamples if prepared.container == "parquet" else ExampleSource
    source = kind(prepared.shards(split), prepared.features.layouts, options.image_size)
    view = options.view(source, title)
    if options.image_size:
        fix = "Drop image_size, and use map(jaxdata.images.resize(224, masks='{name}'))."
        source.check_masks(filter(MASK_NAME.search, view.fields), fix)
    return view
