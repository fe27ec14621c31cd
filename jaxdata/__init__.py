"""Fast, exactly reproducible input pipelines from TensorFlow Datasets to JAX and Flax.

    train, test = jaxdata.load("mnist", split=["train", "test"])
    batch = next(train.stream(128, seed=0))

Loading and streaming import neither JAX nor TensorFlow; the rest loads on first use.
"""

import importlib as _importlib
import typing as _typing

from jaxdata._core.dataset import Dataset, concat
from jaxdata._core.errors import DataError, JaxdataWarning
from jaxdata._core.fields import Field
from jaxdata._core.stream.mix import mix
from jaxdata._core.stream.order import Blocks
from jaxdata._core.stream.stream import Stream

if _typing.TYPE_CHECKING:
    from jaxdata import images, losses, models, preprocess
    from jaxdata._device.to_device import to_device
    from jaxdata._inspect.frame import as_dataframe
    from jaxdata._inspect.grid import show_examples
    from jaxdata._inspect.statistics import statistics
    from jaxdata._sources.arrays import from_arrays
    from jaxdata._sources.arrow.from_huggingface import from_huggingface
    from jaxdata._sources.arrow.from_parquet import from_parquet
    from jaxdata._sources.csv.from_csv import from_csv
    from jaxdata._sources.generator import from_generator
    from jaxdata._sources.image_folder.from_images import from_images
    from jaxdata._sources.records.from_tfrecords import from_tfrecords
    from jaxdata._sources.records.write_tfrecords import write_tfrecords
    from jaxdata._sources.text.from_jsonl import from_jsonl
    from jaxdata._sources.text.from_text import from_text
    from jaxdata._sources.tfds.load import from_tfds_dir, load
    from jaxdata._sources.tokens.from_tokens import from_tokens
    from jaxdata._sources.webdataset.from_webdataset import from_webdataset
    from jaxdata._train.checkpoints.restore import restore, save
    from jaxdata._train.evaluation.evaluate import evaluate, predict
    from jaxdata._train.fit import fit
    from jaxdata._train.result import Result
    from jaxdata._train.step.make_train_step import make_train_step

__version__ = "0.2.0"

__all__ = [
    "Blocks",
    "DataError",
    "Dataset",
    "Field",
    "JaxdataWarning",
    "Result",
    "Stream",
    "as_dataframe",
    "concat",
    "evaluate",
    "fit",
    "from_arrays",
    "from_csv",
    "from_generator",
    "from_huggingface",
    "from_images",
    "from_jsonl",
    "from_parquet",
    "from_text",
    "from_tfds_dir",
    "from_tfrecords",
    "from_tokens",
    "from_webdataset",
    "images",
    "load",
    "losses",
    "make_train_step",
    "mix",
    "models",
    "predict",
    "preprocess",
    "restore",
    "save",
    "show_examples",
    "statistics",
    "to_device",
    "write_tfrecords",
]

_MODULES = ("images", "losses", "models", "preprocess")
_HOMES = {
    "as_dataframe": "_inspect.frame",
    "show_examples": "_inspect.grid",
    "statistics": "_inspect.statistics",
    "from_arrays": "_sources.arrays",
    "from_huggingface": "_sources.arrow.from_huggingface",
    "from_parquet": "_sources.arrow.from_parquet",
    "from_csv": "_sources.csv.from_csv",
    "from_generator": "_sources.generator",
    "from_images": "_sources.image_folder.from_images",
    "from_tfrecords": "_sources.records.from_tfrecords",
    "from_tfds_dir": "_sources.tfds.load",
    "from_jsonl": "_sources.text.from_jsonl",
    "from_text": "_sources.text.from_text",
    "from_tokens": "_sources.tokens.from_tokens",
    "from_webdataset": "_sources.webdataset.from_webdataset",
    "load": "_sources.tfds.load",
    "write_tfrecords": "_sources.records.write_tfrecords",
    "restore": "_train.checkpoints.restore",
    "save": "_train.checkpoints.restore",
    "evaluate": "_train.evaluation.evaluate",
    "predict": "_train.evaluation.evaluate",
    "fit": "_train.fit",
    "Result": "_train.result",
    "make_train_step": "_train.step.make_train_step",
    "to_device": "_device.to_device",
}


def __getattr__(name: str) -> _typing.Any:
    if name in _MODULES:
        return _importlib.import_module(f"jaxdata.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxdata' has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(f"jaxdata.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _repr_html(shown: Dataset | Stream) -> str:
    from jaxdata._inspect.html import to_html

    return to_html(shown)


# Attached here because the core may not depend on the code that draws thumbnails.
Dataset._repr_html_ = Stream._repr_html_ = _repr_html  # type: ignore[attr-defined]
