"""The public names. `__init__.py` reads this file, and imports each name when it is first used."""

from . import audio as audio
from . import images as images
from . import losses as losses
from . import models as models
from . import preprocess as preprocess
from . import video as video
from ._core.dataset import Dataset as Dataset
from ._core.dataset import concat as concat
from ._core.errors import DataError as DataError
from ._core.errors import JaxdataWarning as JaxdataWarning
from ._core.fields import Field as Field
from ._core.stream.mix import mix as mix
from ._core.stream.order import Blocks as Blocks
from ._core.stream.stream import Stream as Stream
from ._device.to_device import to_device as to_device
from ._inspect.frame import as_dataframe as as_dataframe
from ._inspect.grid import show_examples as show_examples
from ._inspect.statistics import statistics as statistics
from ._sources.arrays import from_arrays as from_arrays
from ._sources.arrow.from_huggingface import from_huggingface as from_huggingface
from ._sources.arrow.from_parquet import from_parquet as from_parquet
from ._sources.csv.from_csv import from_csv as from_csv
from ._sources.generator import from_generator as from_generator
from ._sources.image_folder.from_images import from_images as from_images
from ._sources.recordings import from_audio as from_audio
from ._sources.recordings import from_videos as from_videos
from ._sources.records.from_tfrecords import from_tfrecords as from_tfrecords
from ._sources.records.write_tfrecords import write_tfrecords as write_tfrecords
from ._sources.text.from_jsonl import from_jsonl as from_jsonl
from ._sources.text.from_text import from_text as from_text
from ._sources.tfds.load import from_tfds_dir as from_tfds_dir
from ._sources.tfds.load import load as load
from ._sources.tokens.from_tokens import from_tokens as from_tokens
from ._sources.webdataset.from_webdataset import from_webdataset as from_webdataset
from ._train.checkpoints.restore import restore as restore
from ._train.checkpoints.restore import save as save
from ._train.classes import class_names as class_names
from ._train.evaluation.evaluate import evaluate as evaluate
from ._train.evaluation.evaluate import predict as predict
from ._train.export import export as export
from ._train.fit import fit as fit
from ._train.linen import from_linen as from_linen
from ._train.result import Result as Result
from ._train.step.make_train_step import make_train_step as make_train_step

__version__: str
