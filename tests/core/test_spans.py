"""`lengths` and `read_spans` of each kind of source, against slices of the values themselves."""

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._core.transforms.concat import concatenate

KINDS = {
    "arrays": lambda ds, folder: ds._view,
    "store": lambda ds, folder: jd.from_generator(iter(ds))._view,
    "cache": lambda ds, folder: ds[::-1].cache(folder)[::-1]._view,
    "map": lambda ds, folder: ds.map(lambda e: e)._view,
    "records": lambda ds, folder: jd.from_tfrecords(jd.write_tfrecords(ds, folder / "r"))._view,
    "joined": lambda ds, folder: concatenate([ds[:7].cache(folder)._view, ds[7:]._view]),
}


@pytest.mark.parametrize("longest", [6, 900])
@pytest.mark.parametrize("kind", KINDS)
def test_lengths_and_spans_equal_slices(kind, longest, tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "ragged": [rng.integers(9, size=(rng.integers(longest), 2)) for _ in range(20)],
        "dense": rng.random((20, 5)),
    }
    view = KINDS[kind](jd.from_arrays(columns), tmp_path)
    for name, values in columns.items():
        lengths = view.lengths()[name]
        assert lengths.tolist() == [len(value) for value in values]
        chosen = rng.integers(20, size=50)
        starts, stops = np.sort(rng.integers(0, lengths[chosen] + 1, (2, 50)), axis=0)
        spans = view.source.read_spans(np.asarray(view.rows)[chosen], [name], starts, stops)[name]
        expected = [values[i][a:b] for i, a, b in zip(chosen, starts, stops, strict=True)]
        np.testing.assert_array_equal(spans, np.concatenate(expected), strict=True)
