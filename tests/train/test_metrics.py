"""What joins the history: the gradient's norm, items, scalars, functions and callbacks."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from jaxdata._train.loop import pace
from tests.train.toys import Net, arrays, assert_same, data, fit, linear, row_losses

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Nothing was trained")]

SGD = optax.sgd(0.1)


def train(model=None, **options):
    return fit(model or linear(), SGD, data().stream(8), **options)


def lines(folder):
    return list(map(json.loads, (folder / "history.jsonl").read_text().splitlines()))


def saved_steps(folder):
    return sorted(int(path.name[-8:]) for path in folder.glob("jaxdata-step-*"))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_grad_norm_is_that_of_the_whole_batch_before_clipping(accumulate):
    model, stream = linear(), data().stream(8)
    batch = stream.at(0)
    error = np.array(jax.nn.softmax(row_losses(model, batch)[1])) - np.eye(3)[batch["y"]]
    expected = np.hypot(np.linalg.norm(batch["X"].T @ error), np.linalg.norm(error.sum(0))) / 8
    clipped = optax.chain(optax.clip_by_global_norm(1e-3), SGD)
    (entry,) = fit(model, clipped, stream, steps=1, accumulate=accumulate).history
    assert entry["grad_norm"] == pytest.approx(expected, rel=1e-5)
    assert "items" not in entry


@pytest.mark.filterwarnings("ignore:The input is the bottleneck")
def test_items_are_summed_between_entries_across_a_restart_and_logged_as_a_rate(
    tmp_path, monkeypatch
):
    def loss(model, batch, key):
        return jd.losses.cross_entropy(model, batch)[0], {"_count": batch["n"]}

    def run(steps, **options):
        options = {"log_every": 4, "steps_per_dispatch": 1} | options
        return fit(linear(), SGD, stream, steps=steps, loss=loss, **options).history

    monkeypatch.setattr(pace, "perf_counter", iter(range(10**6)).__next__)
    stream = data(n=np.arange(50)).stream(8)
    counts = [stream.at(step)["n"].sum() for step in range(8)]
    run(2, checkpoint_dir=tmp_path / "run")
    history = run(8, checkpoint_dir=tmp_path / "run", log_dir=tmp_path)
    assert [entry["items"] for entry in history] == [sum(counts[:4]), sum(counts[4:])]
    norms = [entry["grad_norm"] for entry in run(4, log_every=1)]
    assert history[0]["grad_norm"] == pytest.approx(np.mean(norms))
    per_example = [
        line["items_per_second"] / line["examples_per_second"] for line in lines(tmp_path)
    ]
    assert per_example == pytest.approx([sum(counts[2:4]) / 16, sum(counts[4:]) / 32])


def test_a_scalar_metric_is_averaged_and_never_sees_padding():
    def loss(model, batch, key):
        return jd.losses.cross_entropy(model, batch)[0], {"size": batch["X"].mean()}

    stream, held_out = data().stream(8), data(11, seed=1)
    (entry,) = train(steps=2, loss=loss, validation=held_out).history
    assert entry["size"] == pytest.approx(np.mean([stream.at(s)["X"] for s in (0, 1)]), abs=1e-6)
    assert entry["val_size"] == pytest.approx(arrays(11, seed=1)["X"].mean(), abs=1e-6)


@pytest.mark.parametrize(("value", "name"), [(1.0, "loss"), (np.ones(8), "_count")])
def test_the_loss_itself_and_its_count_stay_per_example(value, name):
    with pytest.raises(ValueError, match=f"one value per example.*'{name}'"):
        train(steps=1, loss=lambda *_: (jnp.asarray(value), {"_count": jnp.ones(())}))


def test_a_validation_function_gets_the_averaged_weights_and_changes_no_training():
    x, seen = arrays()["X"], []

    def probe(model):
        seen.append(model(x))
        model.train()
        model(x)
        return {"total": seen[-1].sum()}

    options = {"steps": 5, "ema": 0.9, "eval_every": 2}
    result = train(model := Net(), validation={"fid": probe, "quiet": lambda _: {}}, **options)
    assert [entry["fid_total"] for entry in result.history] == [float(y.sum()) for y in seen]
    assert [entry["step"] for entry in result.history] == [2, 4, 5]
    np.testing.assert_allclose(seen[-1], jd.predict(result.ema_model, data()), atol=1e-5)
    train(expected := Net(), steps=5, ema=0.9)
    assert_same(model, expected)


def test_keep_best_follows_a_validation_function_and_the_finished_run_loads(tmp_path):
    scores = iter([3, 1, 2, 2])
    options = {"steps": 6, "log_every": 1, "eval_every": 2, "checkpoint_dir": tmp_path}
    options |= {"validation": {"fid": lambda _: {"score": next(scores)}}}
    first = train(keep_best=("fid_score", "min"), **options)
    assert train(**options).history == first.history
    jd.restore(best := linear(), tmp_path, best=True)
    train(expected := linear(), steps=4)
    assert_same(best, expected)


def test_keep_best_names_what_a_validation_function_gives(tmp_path):
    with pytest.raises(ValueError, match=r"keep_best.*val_score"):
        train(
            steps=1,
            validation=lambda _: {"score": 1},
            keep_best="val_loss",
            checkpoint_dir=tmp_path,
        )


def test_a_dict_from_a_callback_joins_the_history_the_logs_and_checkpoints(tmp_path):
    options = {"log_every": 2, "log_dir": tmp_path, "checkpoint_dir": tmp_path / "run"}
    options["callback"] = lambda step, metrics: metrics | {"twice": jnp.int32(2 * step)}
    train(steps=4, **options)
    history = train(steps=7, **options).history
    for entries in (history, lines(tmp_path)):
        assert [(e["step"], e["twice"]) for e in entries] == [(2, 4), (4, 8), (6, 12), (7, 14)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"validation": lambda _: 0.5}, TypeError, "function 'val' must return a dict"),
        ({"validation": lambda _: {"x": np.ones(2)}}, TypeError, "single numbers"),
        ({"validation": {"grad": lambda _: {"norm": 1}}}, ValueError, "Rename that validation"),
        ({"callback": lambda *_: {"sample": "Once"}}, TypeError, "callback must return a dict"),
        ({"callback": lambda *_: {"loss": 0.0}}, ValueError, "'loss', which the entry has"),
        ({"keep_every": 5}, ValueError, "does nothing without checkpoint_dir"),
    ],
)
def test_results_that_cannot_join_the_history_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        train(steps=1, **options)


def test_keep_every_spares_checkpoints_from_pruning_in_later_calls_too(tmp_path):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "keep_checkpoints": 1}
    train(steps=4, **options)
    train(steps=10, keep_every=4, **options)
    assert saved_steps(tmp_path) == [4, 8, 10]
    train(steps=13, **options)
    assert saved_steps(tmp_path) == [4, 8, 13]


def test_predict_by_buckets_keeps_the_order_and_pads_to_the_longest():
    lengths = [5, 1, 3, 8, 2, 7, 4]
    rows = jd.from_arrays({"X": [np.arange(1, n + 1) for n in lengths]})[::-1]

    def fn(model, batch):
        x = batch["X"]
        return {"twice": 2 * x, "sum": x.sum(1), "width": jnp.full(len(x), x.shape[1])}

    found = jd.predict(nnx.Sequential(), rows, fn=fn, buckets={"X": [4, 8]}, batch_size=2)
    np.testing.assert_array_equal(found["twice"], 2 * rows.pad({"X": 8}).to_arrays()["X"])
    assert found["sum"].tolist() == [n * (n + 1) // 2 for n in lengths[::-1]]
    assert found["width"].tolist() == [4, 8, 4, 8, 4, 4, 8]
