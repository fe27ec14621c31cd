"""`save`, `restore(part=)` and `predict(fn=)`."""

import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from tests.train import checkpoint_v1, checkpoint_v2, job, toys


class Pair(nnx.Module):
    def __init__(self):
        self.net, self.net_2 = job.Net(seed=1), job.Net(seed=2, hidden=4)
        self.heads = nnx.List([nnx.Linear(4, 3, rngs=nnx.Rngs(i)) for i in (5, 6)])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("pair"), Pair()
    jd.save(model, folder)
    return folder, model


def test_a_part_of_a_saved_model_loads_into_a_model_of_its_own(pair):
    folder, saved = pair
    jd.restore(net := job.Net(dropout=0), folder, part="net")
    expected = {k: v for k, v in job.weights(saved.net).items() if "drop" not in k}
    job.assert_same(job.weights(net), expected)
    jd.restore(head := toys.linear(), folder, part="heads.1")
    toys.assert_same(head, saved.heads[1])


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (None, "another model: .* pass part='net_2'"),
        ("net", r"first.kernel was float32\[16, 8\], now float32\[16, 4\].* pass part='net_2'"),
        ("ne", "first.kernel was absent.* pass part='net_2'"),
    ],
)
def test_a_wrong_part_is_refused_and_the_right_one_named(pair, part, words):
    with pytest.raises(ValueError, match=words):
        jd.restore(job.Net(hidden=4), pair[0], part=part)


def test_save_replaces_its_own_model_keeps_class_names_and_never_mixes_with_a_run(tmp_path):
    run, alone = tmp_path / "run", tmp_path / "alone"
    jd.save(model := checkpoint_v1.Total(), alone)
    checkpoint_v2.train(model, run, 3)
    jd.save(model, alone)
    assert len(list(alone.iterdir())) == 1
    jd.restore(again := checkpoint_v1.Total(), alone)
    assert again.total[...] == checkpoint_v1.expected(3)
    swapped = checkpoint_v2.data(("high", "low"))
    assert jd.evaluate(again, swapped, loss=lambda m, b, key: b["y"]) == {"loss": 0.25}
    for folder in (run, run / "jaxdata-step-00000003"):
        with pytest.raises(ValueError, match="replace or hide"):
            jd.save(model, folder)
    with pytest.raises(ValueError, match="model from jaxdata.save"):
        toys.fit(model, optax.sgd(1.0), toys.data().stream(2), steps=1, checkpoint_dir=alone)


def test_predict_gives_what_fn_returns_for_each_row():
    model, arrays = toys.linear(), toys.arrays()
    data = jd.from_arrays({"features": arrays["X"], "y": arrays["y"]})

    def fn(model, batch):
        return {"top": model(batch["features"]).max(-1), "y": batch["y"]}

    found = jd.predict(model, data, fn=fn, batch_size=16)
    np.testing.assert_allclose(found["top"], toys.row_losses(model, arrays)[1].max(1), atol=1e-5)
    np.testing.assert_array_equal(found["y"], arrays["y"])
    with pytest.raises(TypeError, match="array or a dict of arrays, got None"):
        jd.predict(model, data, fn=lambda model, batch: None)
    with pytest.raises(ValueError, match="one result for each of"):
        jd.predict(model, data, fn=lambda model, batch: batch["y"].sum())
