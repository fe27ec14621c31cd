"""Datasets over arrays and data frames that are in memory, mapped or opened."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata._core.arrays import ArraySource, array_source
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import listing
from jaxdata._core.fields import flatten
from jaxdata._sources.disk.array import DiskArray
from jaxdata._sources.disk.opened import left_on_disk
from jaxdata._sources.disk.source import DiskSource


def from_arrays(mapping_or_dataframe: Any) -> Dataset:
    """A Dataset over arrays with one row per example, without copying them.

    Takes a mapping of arrays, memory maps or lists (nested keys are joined with "/"), a pandas
    frame, an Arrow table such as pyarrow's or Polars', or a structured array. Categorical columns
    become class fields, and dates datetime64. Don't change the arrays afterwards.

    Arrays of h5py, Zarr, TensorStore, xarray and Dask, and lists of memory maps, stay on disk.
    Shuffle large ones with `Blocks("auto")`. An HDF5 file that is open for writing must stay open,
    unless its arrays are under 64 MiB and so are read at once.

    Lists of unequal length make a field of varying length, and lists of dicts a JSON field. Times
    with a zone become UTC. A field `_weight` gives sample weights.

    Anything with Arrow's stream interface is typed as by `from_parquet`, except that a dictionary
    column becomes a class field, with the names in the dictionary's order. Use Polars' `Enum` where
    two frames must agree on the ids. A saved state knows such a table by all its values up to 64
    MiB, and by 256 rows above.

    Example:
        >>> ds = jd.from_arrays({"X": np.zeros((100, 4), "float32"), "y": np.arange(100) % 2})
        >>> next(ds.stream(8))["X"].shape
        (8, 4)
    """
    data, pandas = mapping_or_dataframe, sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        if not data.columns.is_unique:
            repeated = data.columns[data.columns.duplicated()]
            raise ValueError(
                f"The frame has several columns named {listing(repeated)}; rename them."
            )
        data = dict(data.items())
    elif isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    elif hasattr(data, "array_keys"):  # a group of Zarr's
        data = {name: each for name, each in data.members(None) if hasattr(each, "shape")}
    elif hasattr(data, "__arrow_c_stream__") and not hasattr(data, "dtype"):
        import pyarrow

        from jaxdata._sources.arrow.table import TableSource

        return Dataset(
            TableSource(data if isinstance(data, pyarrow.Table) else pyarrow.table(data))
        )
    if not isinstance(data, Mapping):
        raise TypeError(
            f"from_arrays needs a mapping or a data frame, got {type(data).__name__}. "
            "Name the arrays: from_arrays({'X': X, 'y': y})."
        )
    if hasattr(data, "dims") and len({values.dims[:1] for values in data.values()}) > 1:
        raise ValueError(
            "These xarray variables begin with different dimensions, so their rows don't belong "
            "together. Choose those of one, put it first with transpose, or rename the dimensions."
        )
    data = {name: left_on_disk(name, values) for name, values in flatten(data).items()}
    if not data:
        raise ValueError("from_arrays needs at least one field, got none.")
    on_disk = DiskArray in map(type, data.values())
    return Dataset(array_source(data, DiskSource if on_disk else ArraySource))
