"""Compressed HDF5 and Zarr: a shuffled epoch, against reading the chunks in order."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata as jd

BATCH = CHUNK = 256
ROW = (32, 32, 3)
# 10 GB when decoded.
CHUNKS = 12_720


def make(folder: Path, _: Path) -> None:
    """Arrays of 10 GB that are quick to write, as all their chunks are the same.

    Zarr's chunks are hard links. HDF5 has no such thing, so its 10 GB are one file of a thirtieth
    under 30 names.
    """
    import h5py

    rng = np.random.default_rng(0)
    # Smooth values with a little noise, which compress to about half, as pictures do.
    chunk = rng.integers(-1, 2, (CHUNK, *ROW)).cumsum(2).astype(np.uint8)
    with h5py.File(folder / "0.h5", "w") as file:
        shape = (CHUNKS // 30 * CHUNK, *ROW)
        array = file.create_dataset("x", shape, "u1", chunks=chunk.shape, compression="gzip")
        array[:CHUNK] = chunk
        _, packed = array.id.read_direct_chunk((0, 0, 0, 0))
        for start in range(CHUNK, len(array), CHUNK):
            array.id.write_direct_chunk((start, 0, 0, 0), packed)
    for copy in range(1, 30):
        os.link(folder / "0.h5", folder / f"{copy}.h5")
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk.shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "zstd"}],
    }
    shape = (CHUNKS * CHUNK, *ROW)
    _open_zarr(folder, metadata, create=True, dtype=np.uint8, shape=shape)[:CHUNK] = chunk
    for index in range(1, CHUNKS):
        os.link(folder / "x.zarr/c.0.0.0.0", folder / f"x.zarr/c.{index}.0.0.0")


def _open_zarr(data: Path, metadata: Any = None, **options: Any) -> Any:
    import tensorstore

    store = {"driver": "file", "path": str(data / "x.zarr")}
    spec = {"driver": "zarr3", "kvstore": store, "metadata": metadata or {}}
    return tensorstore.open(spec, **options).result()


def ours(data: Path, kind: str) -> Iterable[Any]:
    """Shuffled by blocks, with default settings."""
    dataset = jd.from_hdf5(data / "*.h5") if kind == "hdf5" else jd.from_zarr(data / "x.zarr")
    return dataset.stream(BATCH, shuffle=jd.Blocks("auto"))


def _arrays(data: Path, kind: str) -> list[Any]:
    if kind == "zarr":
        return [_open_zarr(data)]
    import h5py

    return [h5py.File(path)["x"] for path in sorted(data.glob("*.h5"))]


def in_order(data: Path, kind: str, ahead: int = 1) -> Iterator[Any]:
    """The library's own reads of whole chunks, not shuffled, so many at a time."""
    for array in itertools.cycle(_arrays(data, kind)):
        for start in range(0, array.shape[0], ahead * CHUNK):
            values = np.asarray(array[start : start + ahead * CHUNK])
            yield from ({"x": chunk} for chunk in np.split(values, ahead))


def grain_blocks(data: Path, kind: str) -> Iterable[Any]:
    """Grain at its best: whole chunks in a shuffled order, mixed in windows as large as ours."""
    import grain

    arrays = _arrays(data, kind)
    starts = [(array, at) for array in arrays for at in range(0, array.shape[0], CHUNK)]
    chunks = grain.MapDataset.source(starts).shuffle(0).repeat()
    chunks = chunks.map(lambda each: np.asarray(each[0][each[1] : each[1] + CHUNK]))
    read = iter(chunks.to_iter_dataset(grain.ReadOptions(os.cpu_count(), 85)))
    rng = np.random.default_rng(0)
    while True:
        window = np.concatenate([*itertools.islice(read, 85)])
        yield from ({"x": window[rows]} for rows in rng.permutation(len(window)).reshape(-1, BATCH))
