"""`accumulate=`, `ema=`, `keep_best=`, several validation sets, `log_dir=` and saving meanwhile."""

import json
import shutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import jaxdata as jd
from jaxdata import losses
from jaxdata._train.checkpoints import folders as checkpoint_folder
from tests.train import toys
from tests.train.toys import assert_same, data, fit, linear

pytestmark = pytest.mark.filterwarnings("ignore:.*left out of training")


def counted(model, batch, key):
    loss, metrics = losses.cross_entropy(model, batch)
    return loss, metrics | {"_count": batch["items"]}


@pytest.mark.parametrize("loss", [None, counted])
@pytest.mark.parametrize("kind", ["stream", "pass with a short end"])
def test_micro_batches_equal_one_batch_with_weights_masks_and_counts(loss, kind):
    rng = np.random.default_rng(0)
    labels = np.where(np.arange(50) % 4 == 1, -1, toys.arrays()["y"])  # a whole micro-batch
    rows = data(y=labels, _weight=rng.random(50, np.float32), items=rng.integers(0, 9, 50))
    runs = []
    for accumulate in (1, 4):
        batches = rows.stream(16, shuffle=False) if kind == "stream" else rows.batches(16)
        options = {"steps": 4, "log_every": 2, "loss": loss, "preprocess": toys.jitter}
        result = fit(model := linear(), optax.sgd(0.5), batches, accumulate=accumulate, **options)
        runs.append((model, result.history))
    assert_same(runs[0][0], runs[1][0], 1e-6)
    assert runs[1][1] == [pytest.approx(entry, abs=1e-6) for entry in runs[0][1]]


def test_each_micro_batch_gets_its_own_dropout_and_batch_statistics():
    model, batch = toys.Net(), data().stream(8).at(0)
    hidden, mean = batch["X"] @ np.array(model.body.kernel[...]), 0
    fit(model, optax.sgd(0.1), data().stream(8), steps=1, accumulate=2)
    for i in range(2):
        mean = 0.5 * mean + 0.5 * hidden[i::2].mean(0)
    np.testing.assert_allclose(model.norm.mean[...], mean, atol=1e-6)
    assert model.drop.rngs.count[...] == 2


def test_a_convolutional_bfloat16_model_accumulates():
    def train(accumulate):
        model = nnx.Conv(1, 3, 4, padding="VALID", param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        loss = lambda m, b, key: losses.cross_entropy(lambda x: m(x[..., None])[:, 0], b)  # noqa: E731
        fit(model, optax.sgd(0.5), data().stream(8), steps=2, loss=loss, accumulate=accumulate)
        return model.kernel[...]

    kernel = train(4)
    assert kernel.dtype == jnp.bfloat16
    np.testing.assert_allclose(kernel.astype(float), train(1).astype(float), atol=0.02)


def test_the_average_is_optaxs_is_validated_and_carries_on_with_the_optimizer():
    model, seen = linear(), []
    options = {"ema": 0.9, "log_every": 1, "validation": data(seed=1)}
    options["callback"] = lambda *_: seen.append(np.array(model.kernel[...]))
    first = fit(model, optax.sgd(0.5), data().stream(8), steps=4, **options)
    result = fit(model, first.optimizer, data().stream(8), steps=9, **options)
    state = (average := optax.ema(0.9)).init(seen[0])
    for kernel in seen:
        expected, state = average.update(kernel, state)
    np.testing.assert_allclose(result.ema_model.kernel[...], expected, atol=1e-6)
    np.testing.assert_array_equal(model.kernel[...], seen[-1])
    scored = toys.row_losses(result.ema_model, toys.arrays(seed=1))[0].mean()
    assert result.history[-1]["val_loss"] == pytest.approx(scored, rel=1e-5)
    assert fit(model, result.optimizer, data().stream(8), steps=10).ema_model is None


def test_the_average_of_bfloat16_weights_moves_by_less_than_their_precision(tmp_path):
    def new_model():
        return nnx.Linear(4, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))

    def step(model, optimizer, batch, key):
        optimizer.step[...] += 1
        model.bias[...] = jnp.full(3, 1 + (optimizer.step[...] > 300), jnp.bfloat16)
        return {}

    options = {"train_step": step, "ema": 0.9999, "checkpoint_dir": tmp_path}
    fit(new_model(), None, data().stream(8), steps=600, **options)
    jd.restore(model := new_model(), tmp_path, ema=True)
    assert model.bias[...].dtype == jnp.bfloat16
    np.testing.assert_allclose(model.bias[...].astype(float), 1.5075, atol=0.005)


SHIFTED = data(seed=2, y=np.arange(50) % 3)


def job(folder, steps, **options):
    options = {
        "accumulate": 2,
        "ema": 0.5,
        "keep_best": "shifted_loss",
        "validation": {"val": data(seed=1), "shifted": SHIFTED},
        "eval_every": 4,
        "log_every": 2,
        "checkpoint_every": 6,
        "keep_checkpoints": 1,
        "checkpoint_dir": folder,
        "log_dir": folder / "logs",
        **options,
    }
    tx = optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.05, 0.0, 50))
    return (model := toys.Net()), fit(model, tx, data().stream(8), steps=steps, **options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("unbroken")), *job(folder, 24)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    def crash(step, metrics):
        if step == 22:
            raise KeyboardInterrupt

    job(folder := tmp_path_factory.mktemp("resumed"), 13)
    with pytest.raises(KeyboardInterrupt):
        job(folder, 24, callback=crash)
    return folder, *job(folder, 24)


def test_every_part_resumes_bit_for_bit(unbroken, resumed):
    assert_same(resumed[1], unbroken[1])
    assert_same(resumed[2].ema_model, unbroken[2].ema_model)
    assert resumed[2].history == unbroken[2].history


def test_the_kept_checkpoint_scores_the_best_value_in_the_history(resumed):
    folder, _, result = resumed
    best = min((e for e in result.history if "shifted_loss" in e), key=lambda e: e["shifted_loss"])
    assert best["step"] < 24 and len(list(folder.glob("jaxdata-step-*"))) == 2
    jd.restore(model := toys.Net(), folder, best=True, ema=True)
    assert jd.evaluate(model, SHIFTED)["loss"] == pytest.approx(best["shifted_loss"], rel=1e-6)
    jd.restore(head := nnx.Linear(8, 3, rngs=nnx.Rngs(1)), folder, ema=True, part="head")
    assert_same(head, result.ema_model.head)
    labels = [line.get_label() for line in result.plot().axes[0].lines]
    assert labels == ["training", "validation", "shifted"]


def test_the_logs_of_a_resumed_run_are_its_history(resumed):
    folder, history = resumed[0] / "logs", resumed[2].history
    lines = [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]
    assert [{k: line[k] for k in e} for line, e in zip(lines, history, strict=True)] == history
    assert lines[-1]["examples_per_second"] > 0 and "input_wait" in lines[-1]
    assert lines[-1]["learning_rate"] == pytest.approx(0.05 * (1 - 23 / 50))
    scalars = event_accumulator.EventAccumulator(str(folder)).Reload()
    tensors = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    for name in history[-1].keys() - {"step"}:
        expected = [(e["step"], np.float32(e[name])) for e in history if name in e]
        assert [(event.step, event.value) for event in scalars.Scalars(name)] == expected
        assert [event.step for event in tensors.Tensors(name)] == [step for step, _ in expected]


def test_a_run_that_its_callback_stops_is_validated_logged_and_kept(tmp_path):
    options = {"keep_best": ("val_loss", "min"), "callback": lambda step, _: step == 6}
    _, result = job(tmp_path, 24, **options)
    last = json.loads((tmp_path / "logs" / "history.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 6 and last["val_loss"] < result.history[1]["val_loss"]
    jd.restore(model := toys.Net(), tmp_path, best=True, ema=True)
    assert jd.evaluate(model, data(seed=1))["loss"] == pytest.approx(last["val_loss"], rel=1e-6)


def test_a_new_run_sets_an_earlier_log_aside(tmp_path):
    fit(linear(), optax.sgd(0.1), data().stream(8), steps=3, log_dir=tmp_path)
    before = (tmp_path / "history.jsonl").read_text()
    with pytest.warns(UserWarning, match="earlier run"):
        fit(linear(), optax.sgd(0.1), data().stream(8), steps=2, log_dir=tmp_path)
    assert (tmp_path / "replaced.jsonl").read_text() == before
    assert json.loads((tmp_path / "history.jsonl").read_text())["step"] == 2


def test_the_half_written_line_of_a_killed_run_is_set_aside(tmp_path):
    options = {"log_every": 2, "checkpoint_dir": tmp_path, "log_dir": tmp_path}
    fit(linear(), optax.sgd(0.1), data().stream(8), steps=4, **options)
    with open(log := tmp_path / "history.jsonl", "a") as file:
        file.write('{"step": 6, "lo')
    fit(linear(), optax.sgd(0.1), data().stream(8), steps=8, **options)
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == [2, 4, 6, 8]
    assert (tmp_path / "replaced.jsonl").read_text() == '{"step": 6, "lo\n'


@pytest.mark.filterwarnings("ignore:Nothing was trained")
def test_a_checkpoint_that_is_validated_only_by_a_later_call_can_be_the_best(tmp_path):
    options = {"steps": 3, "checkpoint_dir": tmp_path}
    fit(model := linear(), optax.sgd(0.1), data().stream(8), **options)
    options |= {"validation": data(seed=1), "keep_best": "val_loss"}
    fit(linear(), optax.sgd(0.1), data().stream(8), **options)
    jd.restore(best := linear(), tmp_path, best=True)
    assert_same(best, model)


def test_a_save_that_fails_while_another_error_ends_the_run_is_raised_too(tmp_path, monkeypatch):
    failing = threading.Event()

    def commit(*_):
        assert failing.wait(60)
        raise OSError("unplugged")

    def callback(step, metrics):
        if step == 3:
            failing.set()
            raise KeyError("mine")

    monkeypatch.setattr(checkpoint_folder, "commit", commit)
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "callback": callback}
    with pytest.raises(OSError, match="unplugged") as caught:
        fit(linear(), optax.sgd(0.1), data().stream(8), steps=9, log_every=1, **options)
    assert isinstance(caught.value.__context__, KeyError)


def test_training_goes_on_during_a_save_which_holds_the_weights_of_its_step(tmp_path, monkeypatch):
    commit, further = checkpoint_folder.commit, threading.Event()
    model, early = linear(), linear()

    def slow_commit(*arguments):
        assert further.wait(60)
        commit(*arguments)

    def callback(step, metrics):
        if step == 4:
            nnx.update(early, jax.tree.map(jnp.copy, nnx.state(model)))
        if step == 6:
            assert not list(tmp_path.glob("*/manifest.json"))
            further.set()
            jd.restore(restored := linear(), tmp_path)
            assert_same(restored, early)

    monkeypatch.setattr(checkpoint_folder, "commit", slow_commit)
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 4, "callback": callback}
    fit(model, optax.sgd(0.5), data().stream(8), steps=7, log_every=1, **options)
    assert len(list(tmp_path.glob("*/manifest.json"))) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"accumulate": 3}, "among 3 micro-batches; use 6 or 9"),
        ({"train_step": lambda *_: {}}, "train_step replaces"),
        ({"ema": 1}, "below 1"),
        ({"ema": None}, "trained with ema="),
        ({"keep_best": "val_accuracy"}, r'\("val_accuracy", "max"\)'),
        ({"keep_best": "val_loss"}, "kept its best checkpoint by"),
        ({"checkpoint_dir": None, "checkpoint_every": None}, "needs checkpoint_dir"),
        ({"validation": {"shifted": data(seed=3)}}, "other validation data"),
        ({"validation": {}}, "each need a name"),
        ({"log_dir": "gs://bucket/logs"}, "local or mounted"),
    ],
)
def test_wrong_arguments_name_the_fix(unbroken, tmp_path, options, words):
    with pytest.raises(ValueError, match=words):
        job(shutil.copytree(unbroken[0], tmp_path / "run"), 30, **options)


def test_a_misspelt_metric_and_absent_parts_are_named(tmp_path):
    options = {"steps": 2, "checkpoint_dir": tmp_path}
    with pytest.raises(ValueError, match="keep_best: .*'val_loss'.*'loss'"):
        fit(linear(), optax.sgd(0.1), data().stream(8), keep_best="val_loss", **options)
    fit(linear(), optax.sgd(0.1), data().stream(8), **options)
    for option, words in [("best", "Train with keep_best="), ("ema", "not trained with ema=")]:
        with pytest.raises(ValueError, match=words):
            jd.restore(linear(), tmp_path, **{option: True})
