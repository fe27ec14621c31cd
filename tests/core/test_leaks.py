"""Rows that would reach both training and testing."""

import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata._io import overlap


def shared(ours, theirs):
    return overlap.shared_rows(ours._view, theirs._view)


def documents(count=40):
    return jd.from_arrays({"tokens": [[i] * (1 + i % 5) for i in range(count)]})


STEPS = {
    "map": lambda ds: ds.map(lambda row: row),
    "cache": lambda ds: ds.map(lambda row: row).cache(),
    "concat": lambda ds: jd.concat([ds[5:], documents(3), ds[:5]]),
    "pad": lambda ds: ds.pad({"tokens": 5}),
    "pack": lambda ds: ds.pack({"tokens": 8}),
    "explode": lambda ds: ds.explode("tokens"),
    "windows": lambda ds: ds.explode("tokens").windows({"tokens": range(2)}, edge="repeat"),
}


@pytest.mark.parametrize("first", STEPS)
@pytest.mark.parametrize("second", STEPS)
def test_overlap_is_seen_through_any_two_operations(first, second):
    ds = documents()
    train = STEPS[first](ds[:25])
    assert shared(STEPS[second](ds[20:]), train) == 5
    assert shared(STEPS[second](ds[25:]), train) == 0
    assert shared(STEPS[second](documents()[:25]), train) == 0


def test_mixtures_and_buckets_show_their_rows():
    ds = documents()
    streams = [
        jd.mix([ds[:9], ds[30:].map(dict)], 4),
        ds[:19].stream(4, buckets={"tokens": [2, 5]}),
    ]
    assert [overlap.shared_rows(ds[5:35]._view, each._plan.view) for each in streams] == [9, 14]


@pytest.mark.parametrize(
    "cut", [lambda ds: ds.pack({"tokens": 7}, "concatenate"), lambda ds: ds.explode("tokens")]
)
def test_parts_that_only_cut_a_document_in_two_share_nothing(cut):
    ds = documents()
    for at in range(1, 8):
        assert not shared(cut(ds)[at:], cut(ds)[:at])
        assert shared(cut(ds)[at - 1 :], cut(ds)[:at])


def test_validation_windows_may_look_back_into_the_training_period():
    series, forecast = jd.from_arrays({"t": np.arange(99)}), {"X": ("t", range(-9, 0))}
    train = series[:80].windows(forecast)
    assert [shared(series[start:].windows(forecast), train) for start in (71, 70)] == [0, 1]


def test_arrays_that_are_wrapped_twice_hold_the_same_rows():
    x, y = np.zeros((30, 4)), np.zeros(30, int)
    train = jd.from_arrays({"X": x[:20], "y": y[:20]})
    assert shared(jd.from_arrays({"y": list(y[::-3]), "X": x[::-3]}), train) == 6
    assert shared(jd.from_arrays({"X": x[20:], "y": y[20:]}), train) == 0
    assert shared(jd.from_arrays({"X": x.copy(), "y": y}), train) == 0
    frame = pd.DataFrame({"kind": pd.Categorical(list("xyxyxy")), "size": np.arange(6.0)})
    assert shared(jd.from_arrays(frame[3:]), jd.from_arrays(frame[:5])) == 2


def test_a_billion_rows_are_compared_without_being_listed():
    class Billion:
        spec = {"n": jd.Field((), np.int64)}

        def __len__(self):
            return 10**9

        def read(self, rows, fields):
            return {"n": rows}

    ds, start = jd.Dataset(Billion()), time.process_time()
    train = jd.concat([ds[:400_000_000], ds[600_000_000:]])[::2].windows({"n": [0]})
    assert shared(ds[400_000_000:600_000_000], train) == 0
    assert shared(ds[[7, 500_000_000]], ds[:-1]) == 2
    assert time.process_time() - start < 1


def test_a_copy_of_a_file_is_overlap_and_a_file_of_its_size_is_not(tmp_path):
    pd.DataFrame({"x": np.arange(1000, 3000)}).to_csv(first := tmp_path / "a.csv", index=False)
    train = jd.from_csv(first)[:1500]
    copy = jd.from_csv(shutil.copy(first, tmp_path / "b.csv"))
    assert (shared(copy, train), shared(copy[1500:], train)) == (1500, 0)
    (tmp_path / "c.csv").write_text(first.read_text().replace("1001", "9999"))
    other = jd.from_csv(tmp_path / "c.csv")
    assert shared(other, train) == 0
    first.unlink()
    assert shared(other, train) == 0


def test_a_picture_that_was_copied_to_another_folder_is_overlap(tmp_path, monkeypatch):
    for name, shade in {"a/1": 1, "a/2": 2, "a/3": 2, "b/1": 1, "b/2": 9, "b/4": 2}.items():
        Path(tmp_path, name).parent.mkdir(exist_ok=True)
        Image.new("L", (9, 9), shade).save(tmp_path / f"{name}.bmp")
    a, b = jd.from_images(tmp_path / "a"), jd.from_images(tmp_path / "b")
    assert (shared(b, a), shared(a[2:], a[:2])) == (2, 0)
    monkeypatch.setattr(overlap, "_MAX_OPENED_FILES", 5)
    assert shared(b, a) == 1


@pytest.mark.parametrize(
    "repeat",
    [
        lambda ds: ds[np.r_[:40, :3]],
        lambda ds: jd.concat([ds, ds[39:]]),
        lambda ds: jd.concat([ds, ds[:2].map(dict)]).cache(),
        lambda ds: ds[np.r_[:40, :3]].explode("tokens"),
        lambda ds: jd.concat([ds.pack({"tokens": 8}), ds[:9].pack({"tokens": 8})]),
    ],
)
def test_repeated_rows_are_not_split_at_random(repeat):
    with pytest.raises(ValueError, match="more than once.*group="):
        repeat(documents()).split([0.5, 0.5])


def test_repeats_can_be_split_by_group_and_equal_rows_by_row():
    ds = jd.from_arrays({"id": np.arange(20)})
    first, second = jd.concat([ds, ds]).split([0.5, 0.5], group="id")
    assert not set(first.column("id")) & set(second.column("id"))
    twins = jd.concat([ds[:5], jd.from_arrays({"id": np.arange(20)}), ds[5:]])
    assert [*map(len, twins.split([0.5, 0.5]))] == [20, 20]


def test_only_windows_that_share_no_row_are_split_at_random():
    series = jd.from_arrays({"t": np.arange(80), "day": np.arange(80) // 20})
    sliding = series.windows({"t": range(4)}, by="day")
    for windows in (sliding, sliding.map(dict).cache(), series.windows({"t": range(4)}, stride=3)):
        with pytest.raises(ValueError, match="windows overlap"):
            windows.split([0.5, 0.5])
    for first, second in [
        sliding.split([0.5, 0.5], group="day"),
        series.windows({"t": range(4)})[::4].split([0.5, 0.5]),
        series.windows({"t": range(4)}, stride=4).split([0.5, 0.5]),
    ]:
        assert not np.isin(first.column("t"), second.column("t")).any()


SERIES = jd.from_arrays({"t": np.arange(40), "day": np.arange(40) // 10})


@pytest.mark.parametrize("by", [None, "day"])
@pytest.mark.parametrize(
    "choose",
    [
        lambda ds: ds.split([0.5, 0.5])[0],
        lambda ds: ds.filter(lambda row: row["t"] != 14).map(dict).cache(),
        lambda ds: jd.concat([ds[:10], ds[[20, 21, 23]]]),
    ],
)
def test_windows_across_gaps_are_refused(choose, by):
    with pytest.raises(ValueError, match="gaps"):
        choose(SERIES).windows({"t": range(2)}, by)


def test_slices_strides_and_whole_episodes_have_no_gaps():
    def steps(ds, by=None):
        return set(np.diff(ds.windows({"t": range(3)}, by).column("t")).ravel())

    assert steps(SERIES.where(day=1)) == steps(SERIES.where(day=[0, 2]), "day") == {1}
    assert steps(SERIES.split([0.5, 0.5], group="day")[0], "day") == {1}
    assert steps(SERIES[3::2]) == steps(SERIES[np.arange(40) % 2 == 0]) == {2}
    assert steps(jd.concat([SERIES[[0, 1, 5]]])) == {1, 4}


@pytest.mark.parametrize("thread_safe", [False, True])
def test_threads_take_turns_at_a_source_unless_it_is_thread_safe(thread_safe):
    class Rows:
        readers, most = 0, 0

        def __len__(self):
            return 8

        def __getitem__(self, i):
            self.readers += 1
            time.sleep(0.002)
            self.most, self.readers = max(self.most, self.readers), self.readers - 1
            return {"i": i}

    rows = Rows()
    datasets = [jd.Dataset(rows, thread_safe=thread_safe) for _ in range(3)]
    threads = [threading.Thread(target=each.to_arrays) for each in datasets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (rows.most > 1) == thread_safe
