"""Parquet files as a Dataset."""

from collections.abc import Mapping
from typing import Any

from jaxdata._core.dataset import Dataset
from jaxdata._core.fields import Field
from jaxdata._io.paths import Format, Paths
from jaxdata._sources.arrow.parquet_source import ParquetSource
from jaxdata._sources.options import ReadOptions, load_files

FORMAT = Format((".parquet", ".parq", ".pq"), any_name=True)


def from_parquet(
    pattern_or_paths: Paths, *, spec: Mapping[str, Field] | None = None, **read: Any
) -> Dataset:
    """The rows of Parquet files, local or remote, reading only the columns that are used.

    Members of structs are joined with "/", lists vary in length, and dates become datetime64.
    Hugging Face's class names, images and fixed arrays are recognised. Files may differ in their
    columns: what one lacks is null there, and numbers take a dtype that holds them all.

    Args:
        pattern_or_paths: A file, a glob, a folder or a list of them.
        spec: Fields to declare rather than infer: a default for nulls, a fixed length, another
            dtype, class names for a text column, or `kind="image"` for a binary one.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`. Sounds and
            videos stay bytes, unless `spec=` gives them that kind, or `sample_rate=` asks for
            the sounds, in mono at that rate.

    Example:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> table = pa.table({"tokens": [[5, 2, 9], [7]], "mood": ["good", "bad"]})
        >>> pq.write_table(table, "reviews.parquet")
        >>> mood = jd.Field((), "int32", names=["bad", "good"])
        >>> reviews = jd.from_parquet("reviews.parquet", spec={"mood": mood})
        >>> reviews[0]["tokens"].tolist(), reviews.column("mood").tolist()
        ([5, 2, 9], [1, 0])
    """
    return load_files(
        pattern_or_paths, FORMAT, ReadOptions.of(read, spec, sounds=True), ParquetSource
    )
