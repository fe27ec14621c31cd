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

    Types, and what a null becomes:
        integer, bool, binary        the same; a null raises
        float; string                the same; NaN or ""
        date, timestamp              datetime64 in UTC; a null raises
        time, duration               timedelta64; a null raises
        decimal                      float64 up to 15 digits, else str
        dictionary                   its values
        struct                       a field for each member, null where the struct is
        list                         a leading axis that varies; empty
        fixed list, tensor, Array2D  fixed axes
        map                          the lists `name/key` and `name/value`
        ClassLabel                   a class field; -1
        Image                        upright pixels, also from a struct of bytes and path; raises
        Audio, Video                 `name/bytes` and `name/path`, unless you ask for decoding

        Columns that are always null, unions, and pandas' and Dask's unnamed row labels are left
        out. pandas writes no column for a RangeIndex, even a named one; `to_parquet(index=True)`
        does. In `spec`, dates take `default="NaT"`, "str" makes text of numbers, and
        "datetime64[us]" reads Spark's timestamps outside 1678 to 2261.

    Images:
        Opening reads the footers, and the first 32 rows of each column of images or sounds. Those
        decide an image field's size, channels and dtype. A later image of another size asks for
        `image_size`, and one that would lose colour or depth raises. Images and sounds that are
        given only by their path are read from there, and never cached automatically.

        These raise until `spec` declares the field: an Image whose mode is not L, RGB or RGBA,
        images that seem to be masks and whose ids would change, and a tensor with permuted axes.

    Files that differ:
        A value that the wider dtype would change raises. Numbers beside text, or fixed lengths that
        differ, need `spec`. A field whose nesting or class names differ must be left out with
        `fields`.

    Large files:
        A row group is decoded from its start, a few megabytes at a time, and the process keeps the
        latest 128 MiB. Reading in order decodes each once. Under `shuffle=True`, each file's column
        is soon copied to the cache folder and mapped, uncompressed but with images still encoded.
        Later runs use that copy; with `cache=False` it is temporary.

        Under `Blocks`, nothing remote is copied. Use `Blocks("auto")`: blocks of a fixed size don't
        line up with row groups, so each host fetches the data `1 + group rows / size` times an
        epoch, and the default size is far too small.

    Limits:
        - A truncated, damaged, encrypted or replaced file raises. `drop_damaged()` leaves out rows
          with a null that has no default, and those from a damaged page to its row group's end.
        - Damage that still decodes is noticed only if the writer added checksums, with
          `write_page_checksum=True`.
        - Refused before decoding: a footer above 256 MiB, a column of above 1 GiB a row on average,
          and a row group's column that inflates past 1 GiB plus 250 times its stored size.
        - A saved state knows the files by their footers and checksums of their bytes, so they may
          move but not be written anew.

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
