"""`fit` and `to_device` on streams whose plan changes."""

import itertools
import json
import shutil
import signal
from pathlib import Path

import cv2
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from jaxdata._train.step.compile import Program
from tests.train import checkpoint_v1, checkpoint_v2, job, phased
from tests.train.toys import arrays, assert_same, data, fit, linear

pytestmark = pytest.mark.slow

SGD = optax.sgd(0.1)
LEFT, RIGHT = data(row=np.arange(50)), data(seed=1, row=np.arange(100, 150))


def witness(model, optimizer, batch, key):
    return {"rows": (batch["row"] * jnp.arange(1, len(batch["row"]) + 1)).sum()}


def assert_trains_on_its_batches(stream, steps, **options):
    result = fit(linear(), None, stream, steps=steps, log_every=5, train_step=witness, **options)
    rows = [stream.at(step)["row"] for step in range(steps)]
    seen = np.reshape([(each * np.arange(1, len(each) + 1)).sum() for each in rows], (-1, 5))
    assert [entry["rows"] for entry in result.history] == seen.mean(1).tolist()


def plan():
    mixed = jd.mix({"left": LEFT, "right": RIGHT}, 8, source="source")
    weighted = RIGHT[:20].stream(4, weights=np.arange(20))
    return LEFT.stream(4).then(3, mixed).then(11, mixed, skip=4).then(12, weighted)


@pytest.mark.parametrize(
    "route",
    [{"resident": True}, {"resident": False}, {"resident": False, "steps_per_dispatch": 1}],
    ids=str,
)
def test_fit_takes_each_phases_batches_and_compiles_once_for_each_shape(route, monkeypatch):
    compiled, real = [], Program._compile
    monkeypatch.setattr(Program, "_compile", lambda *given: compiled.append(1) or real(*given))
    assert_trains_on_its_batches(plan(), 15, **route)
    assert len(compiled) == (3 if route["resident"] else 2)  # resident columns differ in length


def test_to_device_follows_the_phases_and_a_state_back_into_an_earlier_one():
    stream = plan()
    start, batches = stream.get_state(), jd.to_device(stream)
    expected = [stream.at(step)["row"].tolist() for step in range(14)]
    for _ in range(2):
        assert [batch["row"].tolist() for batch in itertools.islice(batches, 14)] == expected
        assert stream.step == 14
        stream.set_state(start)


@pytest.mark.parametrize(
    ("skip", "ends"), [(0, [10, 14, 17, 19]), (3, [10, 13, 14, 16]), (9, [10, 13])]
)
def test_epochs_and_validation_follow_a_batch_that_grows(skip, ends):
    # Steps take 5 of 50 rows, and from step 12 on, 20.
    stream = LEFT.stream(5).then(12, LEFT.stream(20), skip=skip)
    result = fit(linear(), None, stream, epochs=4, train_step=witness, validation=lambda _: {})
    assert [entry["step"] for entry in result.history] == ends
    assert stream.epochs(result.step) >= 4


def test_a_run_killed_in_each_phase_and_given_a_new_one_ends_as_an_unbroken_run(tmp_path):
    for phases, fatal in [(2, 5), (2, 12), (3, 18)]:
        with job.running("phased", tmp_path / "run", phases, fatal) as process:
            output = process.communicate(timeout=300)[0]
            assert process.returncode == -signal.SIGKILL, output
    result = phased.train(model := job.Net(), 3, checkpoint_dir=tmp_path / "run", log_dir=tmp_path)
    expected = phased.train(whole := job.Net(), 3)
    job.assert_same(job.weights(model), job.weights(whole))
    job.assert_same(job.weights(result.optimizer), job.weights(expected.optimizer))
    assert result.history == expected.history
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [
        entry["step"] for entry in expected.history if entry["step"] > 16
    ]


@pytest.mark.parametrize("through", ["checkpoint", "optimizer"])
def test_only_the_phases_that_have_begun_must_stay(tmp_path, through):
    old, mixed = LEFT.stream(8).then(2, LEFT.stream(8), skip=1), jd.mix([LEFT, RIGHT], 8)
    options = {"checkpoint_dir": tmp_path} if through == "checkpoint" else {}
    first = fit(model := linear(), SGD, old.then(4, RIGHT.stream(8, seed=9)), steps=4, **options)
    optimizer = SGD if options else first.optimizer
    for other in (mixed, LEFT.stream(8), old.then(3, mixed)):
        with pytest.raises(ValueError, match=r"another stream.*\.then\(4, new_stream\)"):
            fit(model, optimizer, other, steps=7, **options)
    fit(model, optimizer, old.then(4, mixed), steps=7, **options)
    fit(expected := linear(), SGD, old.then(4, mixed), steps=7)
    assert_same(model, expected)


def test_a_version_2_checkpoint_takes_a_new_phase(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/checkpoint", tmp_path / "old")
    rows, seen = checkpoint_v2.data(), []

    def loss(model, batch, key):
        return -model.total[...] * batch["x"], {"x": batch["x"]}

    stream = rows.stream(2, shuffle=False).then(3, rows.stream(4, shuffle=False))
    options = {"steps": 5, "log_every": 1, "loss": loss, "checkpoint_dir": folder}
    options["callback"] = lambda step, metrics: seen.append(metrics["x"])
    fit(checkpoint_v1.Total(), optax.sgd(1.0, momentum=0.5), stream, **options)
    assert seen == [np.mean([6, 7, 8, 9]), np.mean([10, 11, 12, 13])]


def test_a_used_optimizer_takes_its_data_mapped_and_data_that_it_was_only_planned_to_see():
    optimizer = fit(
        model := linear(), SGD, LEFT.stream(8).then(5, RIGHT.stream(8)), steps=1
    ).optimizer
    fit(model, optimizer, LEFT.map(dict).stream(8), steps=6)
    assert fit(model, optimizer, RIGHT.stream(8, seed=3), steps=7).step == 7


def test_what_is_wrong_with_a_later_phase_is_said_before_any_training():
    model, later = linear(), RIGHT.stream(6, transform=lambda row, rng: row)
    for options, words in [
        ({"accumulate": 4}, "among 4 micro-batches"),
        ({"resident": True}, "has a transform"),
        ({"validation": RIGHT[:5]}, "shares 5 rows"),
    ]:
        with pytest.raises(ValueError, match=words):
            fit(model, SGD, LEFT.stream(8).then(3, later), steps=5, **options)
    assert_same(model, linear())


def test_a_phase_whose_classes_are_numbered_otherwise_is_aligned():
    def named(y, names):
        return data(seed=1, y=y).map(dict, spec={"y": jd.Field((), "int64", names=names)})

    def trained(later):
        first = named(np.arange(50) % 2, ["a", "b"]).stream(8)
        plan = first.then(2, named(y, ["a", "b", "c"])[1:].stream(8)).then(4, later[2:].stream(8))
        fit(model := linear(), SGD, plan, steps=6)
        assert jd.class_names(model) == {"y": ("a", "b", "c")}
        return model

    y = arrays(seed=1)["y"]
    assert_same(trained(named(2 - y, ["c", "b", "a"])), trained(named(y, ["a", "b", "c"])), 1e-6)


@pytest.mark.filterwarnings("ignore:Reading .* without a cache")
def test_damaged_rows_are_replaced_so_the_data_cannot_be_resident(tmp_path):
    for i in range(120):
        cv2.imwrite(str(tmp_path / f"{i:03}.png"), np.full((4, 4, 3), i, np.uint8))
    bad = tmp_path / "007.png"
    bad.write_bytes(bad.read_bytes()[:45])
    stream = jd.from_images(tmp_path).stream(4, shuffle=False, damaged="replace")

    def step(model, optimizer, batch, key):
        return {"pixel": batch["image"][3, 0, 0, 0]}

    with pytest.raises(ValueError, match="can't be resident: damaged=.*drop_damaged"):
        fit(linear(), None, stream, steps=3, train_step=step, resident=True)
    result = fit(linear(), None, stream, steps=3, log_every=1, train_step=step)
    replacement = stream.at(1)["image"][3, 0, 0, 0]
    assert [entry["pixel"] for entry in result.history] == [3, replacement, 11]
    assert replacement != 7
    bad.unlink()
    sound = jd.from_images(tmp_path).stream(4, shuffle=False, damaged="replace")
    result = fit(linear(), None, sound, steps=2, log_every=1, train_step=step, resident=True)
    assert [entry["pixel"] for entry in result.history] == [3, 8]


def test_a_loss_that_is_not_finite_names_the_rows_and_their_places(tmp_path):
    path = tmp_path / "points.csv"
    path.write_text("x\n" + "1.5\n" * 6 + "inf\n" + "1.5\n")
    clean = jd.from_arrays({"x": np.ones(8, "float32")})
    stream = clean.stream(4).then(1, jd.mix({"csv": jd.from_csv(path)}, 4, shuffle=False))

    def message(loss):
        with pytest.raises(FloatingPointError) as raised:
            fit(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), SGD, stream, steps=4, loss=loss)
        return [line.split()[:3] for line in str(raised.value).splitlines() if str(path) in line]

    assert message(lambda model, batch, key: batch["x"]) == [["2", "csv", "6"]]
    whole = message(lambda model, batch, key: 1 / (batch["x"] - 1.5))
    assert whole == [[str(i), "csv", str(i)] for i in range(4)]


def test_a_step_reads_one_source_id_for_a_corpus_that_leaves_and_returns():
    named = {"left": LEFT, "right": RIGHT, "late": data(seed=2, row=np.arange(200, 250))}

    def mix(*names):
        return jd.mix({name: named[name] for name in names}, 8, source="source")

    def step(model, optimizer, batch, key):
        return {"wrong": (batch["source"] != batch["row"] // 100).sum()}

    stream = mix("left", "right").then(2, mix("left", "late")).then(4, mix(*named))
    assert fit(linear(), None, stream, steps=6, train_step=step).history[-1]["wrong"] == 0
