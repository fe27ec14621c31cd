import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxdata as jd


def test_a_frame_comes_back_as_it_went_in():
    frame = pd.DataFrame(
        {"x": [1.5, np.nan, 3], "note": ["a", "", "c"], "kind": pd.Categorical(["u", None, "v"])}
    )
    pd.testing.assert_frame_equal(jd.as_dataframe(jd.from_arrays(frame)), frame)


def test_a_stream_gives_its_next_batch_and_does_not_move(pets):
    stream = pets.stream(5, seed=1)
    frame = jd.as_dataframe(stream)
    np.testing.assert_array_equal(np.stack(frame["image"]), stream.at(0)["image"])
    assert stream.step == 0
    assert "uint8[6, 8, 3]" in repr(frame)


def test_repeated_names_stay_apart_and_unnamed_ids_stay_visible():
    batch = {"label": np.array([0, 1])}
    assert list(jd.as_dataframe(batch, names=["crane"] * 2)["label"]) == ["crane (0)", "crane (1)"]
    assert list(jd.as_dataframe(batch, names=["only"])["label"]) == [0, 1]


def test_an_empty_dataset_gives_empty_tables(pets):
    assert jd.as_dataframe(pets[:0]).shape == (0, 2)
    assert "0 rows" in pets[:0]._repr_html_()


def test_thumbnails_show_the_rows_that_a_filtered_frame_holds(pets):
    frame = jd.as_dataframe(pets)
    found = re.findall(r'base64,([^"]+)', frame[frame["label"] == "cat"]._repr_html_())
    shown = [np.asarray(Image.open(io.BytesIO(base64.b64decode(png))))[::8, ::8] for png in found]
    np.testing.assert_array_equal(shown, pets.column("image")[::3])


@pytest.mark.parametrize("with_pictures", [True, False])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.stream(2), jd.as_dataframe])
def test_users_text_stays_text(pets, view, with_pictures):
    columns = {"<i>name</i>": ["<script>$x$</script>"] * 12, "raw": [b"<u>"] * 12}
    columns |= {"image": pets.column("image")} if with_pictures else {}
    html = view(jd.from_arrays(columns))._repr_html_()
    assert not re.search("<(script|i|u)>", html)
    assert "&lt;script&gt;$x$" in html
    assert "mathjax_ignore" in html


def test_a_table_reads_only_the_rows_it_shows_and_reports_damage():
    class Source:
        spec = {"x": jd.Field((), int)}

        def __len__(self):
            return 10**12

        def read(self, rows, fields):
            if rows.max() > 4:
                raise jd.DataError("<shard> is damaged")
            return {"x": rows}

    dataset = jd.Dataset(Source())
    assert dataset._repr_html_().count("<td") == 5
    assert "&lt;shard&gt; is damaged" in dataset[5:]._repr_html_()
