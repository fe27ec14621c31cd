"""Streams in `Blocks` fetch each window once, and read their rows from it."""

import collections
import weakref

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._core.source import STRICT, Source


class Remote(Source):
    """Counts the rows that are fetched in bulk, and those that are read with no window."""

    spec = {"id": jd.Field((), np.int64), "tokens": jd.Field((None,), np.int64)}
    remote = True

    def __init__(self, failing=False):
        self.failing, self.windows = failing, weakref.WeakValueDictionary()
        self.fetched, self.missed, self.most_held = collections.Counter(), 0, 0

    def __len__(self):
        return 2400

    def prefetch(self, rows, fields):
        if self.failing:
            raise OSError("no answer")
        self.fetched.update(rows.tolist())
        self.windows[self.fetched.total()] = window = rows.copy()
        self.most_held = max(self.most_held, sum(map(len, self.windows.values())))
        return window

    def lengths(self, rows, fields):
        return {"tokens": 1 + rows % 4}

    def read(self, rows, fields, decoding=STRICT):
        held = np.concatenate([[], *self.windows.values()])
        self.missed += np.isin(rows, held, invert=True).sum()
        tokens = np.fromiter((np.arange(1 + row % 4) for row in rows), object)
        return {name: {"id": rows.copy(), "tokens": tokens}[name] for name in fields}


BLOCKS = {"shuffle": jd.Blocks(10, 10), "threads": 0}
BUCKETS = {"buckets": {"tokens": [2, 4]}}
STREAMS = {
    "plain": lambda ds: ds.stream(20, **BLOCKS),
    "mix": lambda ds: jd.mix([ds[:1200], ds[1200:]], 20, **BLOCKS),
    "mix by batch": lambda ds: jd.mix([ds[:1200], ds[1200:]], 20, per="batch", **BLOCKS),
    "buckets": lambda ds: ds.stream(20, **BUCKETS, **BLOCKS),
    "mix in buckets": lambda ds: jd.mix([ds[:1200], ds[1200:]], 20, **BUCKETS, **BLOCKS),
}


@pytest.mark.filterwarnings("error::jaxdata.JaxdataWarning")
@pytest.mark.parametrize("kind", STREAMS)
def test_each_row_is_fetched_once_and_read_from_its_window(kind):
    source = Remote()
    stream = STREAMS[kind](jd.Dataset(source))
    source.missed = 0
    ids = np.concatenate([next(stream)["id"] for _ in range(80)])
    assert source.missed == 0 and len(set(ids)) == 1600
    assert set(source.fetched.values()) == {1} and source.most_held <= 1600


def test_a_window_that_cannot_be_fetched_changes_no_batch():
    failing, working = (STREAMS["mix"](jd.Dataset(Remote(each))) for each in (True, False))
    for _ in range(20):
        np.testing.assert_array_equal(next(failing)["id"], next(working)["id"])
