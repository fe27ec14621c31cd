import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import jaxdata as jd


def test_image_moments_are_by_channel_and_standardize_the_images(pets):
    images, found = pets.column("image"), jd.statistics(pets)["image"]
    np.testing.assert_allclose(found.mean, images.mean((0, 1, 2)))
    np.testing.assert_allclose(found.std, images.std((0, 1, 2)))
    assert (found.min, found.max, found.missing) == (images.min(), images.max(), 0)
    scaled = jd.preprocess.standardize(found.mean, found.std, "image")({"image": images})
    np.testing.assert_allclose(np.std(scaled["image"], (0, 1, 2)), 1, rtol=1e-4)


def test_moments_equal_numpys_over_many_chunks_with_gaps_and_a_large_offset():
    random = np.random.default_rng(0)
    x = random.normal(1e9, 1, (50_000, 3)) + np.linspace(0, 5, 50_000)[:, None]
    x[random.random(x.shape) < 0.1] = np.nan
    x[:20_000, 2] = np.nan
    found = jd.statistics(jd.from_arrays({"x": x}))["x"]
    np.testing.assert_allclose(found.mean, np.nanmean(x, 0), rtol=1e-13)
    np.testing.assert_allclose(found.std, np.nanstd(x, 0), rtol=1e-5)
    assert found.missing == np.isnan(x).sum()


def test_classes_are_counted_by_name_with_absent_and_missing_ones():
    kinds = pd.Series(pd.Categorical(["b", "a", None, "b"], ["a", "b", "c"]))
    stats = jd.statistics(jd.from_arrays({"kind": kinds, "town": ["x", "", "y", "x"]}))
    assert (stats["kind"].counts, stats["kind"].missing) == ({"a": 1, "b": 2, "c": 0}, 1)
    assert (stats["town"].counts, stats["town"].missing) == ({"x": 2, "y": 1}, 1)
    assert "a (1), b (2), c (0)" in str(stats)


def test_varying_and_ragged_lengths_are_reported():
    columns = {"flat": [[1, 2, 3], [], [6]], "ragged": [[[1], [2, 3]], [[4, 5, 6], [7]], [[8], []]]}
    stats = jd.statistics(jd.from_arrays(columns))
    assert (stats["flat"].smallest, stats["flat"].largest, stats["flat"].mean) == ((0,), (3,), 3)
    assert (stats["ragged"].largest, stats["ragged"].mean) == ((2, 3), 4.5)


def test_awkward_values_stay_exact_and_fit_strict_json():
    columns = {"id": [2**62 + 1, 3], "gap": [[np.nan, 1], [np.inf, 2]], "raw": [b"\xff"] * 2}
    found = json.loads(
        json.dumps(jd.statistics(jd.from_arrays(columns)).to_dict(), allow_nan=False)
    )
    assert found["fields"]["id"]["max"] == 2**62 + 1
    assert found["fields"]["gap"]["mean"] == [None, 1.5]


def test_memory_does_not_grow_with_the_rows():
    def peak(rows):
        dataset = jd.from_arrays({"id": np.arange(rows), "x": np.zeros((rows, 4))})
        tracemalloc.start()
        assert jd.statistics(dataset)["id"].counts is None
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1_000_000) < 1.5 * peak(100_000)


def test_the_plot_has_a_bar_for_each_class_under_its_literal_name(pets):
    figure = jd.statistics(pets).plot()
    figure.canvas.draw()
    assert [bar.get_width() for bar in figure.axes[1].patches] == [4, 4, 4]
    assert figure.axes[1].get_yticklabels()[1].get_text() == r"$\nope{$"


def test_no_rows_and_wrong_calls(pets):
    assert jd.statistics(pets[:0])["image"].mean is None
    with pytest.raises(TypeError, match="needs a Dataset"):
        jd.statistics(pets.stream(2))
    with pytest.raises(KeyError, match="Did you mean 'label'"):
        jd.statistics(pets)["labl"]


def test_means_of_several_columns_print_as_one_list():
    said = repr(jd.statistics(jd.from_arrays({"x": np.array([[1, 0, 4], [3, 0, 6]])})))
    assert "[2, 0, 5]  [1, 0, 1]" in said


def test_a_stream_is_refused_with_what_to_pass_instead(pets):
    with pets.stream(2) as stream, pytest.raises(TypeError, match="the dataset it reads"):
        jd.statistics(stream)
