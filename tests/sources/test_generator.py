import tracemalloc

import numpy as np
import pytest

import jaxdata as jd


def test_pairs_become_x_and_y_and_the_generator_runs_once():
    runs = []

    def pairs():
        runs.append(1)
        buffer = np.zeros(2, np.float32)
        for i in range(5):
            buffer[:] = i
            yield buffer, i

    ds = jd.from_generator(pairs)
    assert ds.column("X").tolist() == [[i, i] for i in range(5)]
    assert ds.column("y").tolist() == list(range(5))
    assert runs == [1]


def test_a_late_change_of_length_or_dtype_widens_the_field():
    items = [{"t": [1, 2], "v": 0}] * 3000 + [{"t": [], "v": 0.5}]
    ds = jd.from_generator(lambda: items)
    assert ds.spec == {"t": jd.Field((None,), np.int64), "v": jd.Field((), np.float64)}
    assert (ds[0]["t"].tolist(), ds[-1]["t"].tolist(), ds[-1]["v"]) == ([1, 2], [], 0.5)


def test_memory_stays_bounded():
    tracemalloc.start()
    ds = jd.from_generator(lambda: ({"x": np.full(1 << 18, i, np.uint8)} for i in range(250)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 << 20
    assert (ds[249]["x"] == 249).all()


def test_a_tf_data_pipeline_comes_through_as_numpy():
    import tensorflow as tf
    import tensorflow_datasets as tfds

    pipeline = tf.data.Dataset.range(4).map(
        lambda i: {
            "a": {"n": tf.range(i)},
            "s": tf.strings.as_string(i),
            "r": tf.ragged.range(tf.range(i + 2)),
        }
    )
    ds = jd.from_generator(lambda: tfds.as_numpy(pipeline))
    for ours, theirs in zip(ds, pipeline, strict=True):
        assert ours["a/n"].tolist() == theirs["a"]["n"].numpy().tolist()
        assert ours["s"] == theirs["s"].numpy()
        assert [row.tolist() for row in ours["r"]] == theirs["r"].to_list()


def test_a_failed_run_leaves_nothing_that_passes_for_a_result(tmp_path):
    with pytest.raises(jd.DataError, match="item 1 has the fields 'b'"):
        jd.from_generator(lambda: [{"a": 1}, {"b": 1}], path=tmp_path)
    assert list(jd.from_generator(lambda: [{"a": 2}], path=tmp_path)) == [{"a": 2}]


@pytest.mark.parametrize(
    ("items", "error", "message"),
    [
        ([], ValueError, "no examples"),
        ([1], TypeError, "dict or an"),
        ([{"a": 1}, {"a": "x"}], jd.DataError, "item 1, field 'a'"),
        ([{"a": None}], jd.DataError, "item 0, field 'a'"),
    ],
)
def test_bad_items_are_named(items, error, message):
    with pytest.raises(error, match=message):
        jd.from_generator(lambda: items)
