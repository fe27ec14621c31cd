import json
import random
import shutil
import signal
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from tests.train import checkpoint_v1, job

STEPS = 160


def contents(folder):
    paths = [folder, *folder.rglob("*")]
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def saved_steps(folder):
    return sorted(json.loads(p.read_text())["step"] for p in folder.glob("*/manifest.json"))


def wait_for_a_step(process):
    lines = []
    for line in process.stdout:
        if line.startswith("step"):
            return int(line.split()[1])
        lines.append(line)
    pytest.fail("".join(lines))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("trained"), job.Net()
    job.train(model, 20, checkpoint_dir=folder, checkpoint_every=4)
    return folder, job.weights(model)


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


def test_a_run_killed_again_and_again_ends_bit_for_bit_as_one_never_killed(tmp_path):
    for event, text, complete in [
        ("os.rename", "00000020/arrays", [10]),  # while Orbax is writing
        ("os.rename", "00000030/manifest", [10, 20]),  # between the arrays and the manifest
        ("shutil.rmtree", "00000010", [20, 30, 40]),  # while pruning
    ]:
        with job.running("killable", tmp_path, STEPS, event, text) as process:
            output = process.communicate(timeout=600)[0]
        assert process.returncode == -signal.SIGKILL, output
        assert saved_steps(tmp_path) == complete
        assert len(names(tmp_path)) == len(complete) + 1
    delays = random.Random(0)
    for _ in range(2):
        with job.running("killable", tmp_path, STEPS) as process:
            assert wait_for_a_step(process) > 40
            time.sleep(delays.uniform(0, 0.3))
    with job.running("killable", tmp_path, STEPS) as process:
        reached = wait_for_a_step(process)
        process.terminate()
        output = process.communicate(timeout=600)[0]
    assert process.returncode == 143, output
    assert reached <= saved_steps(tmp_path)[-1] < STEPS

    model, unbroken = job.Net(seed=9), job.Net()
    result = job.train(model, STEPS, checkpoint_dir=tmp_path, checkpoint_every=10)
    expected = job.train(unbroken, STEPS)
    job.assert_same(job.weights(model), job.weights(unbroken))
    job.assert_same(job.weights(result.optimizer), job.weights(expected.optimizer))
    assert [e["step"] for e in result.history] == [e["step"] for e in expected.history]
    losses = [[entry["loss"] for entry in each.history] for each in (result, expected)]
    np.testing.assert_allclose(*losses, rtol=1e-6)
    assert len(names(tmp_path)) == len(saved_steps(tmp_path)) == 3


def test_old_checkpoints_are_pruned(trained):
    assert saved_steps(trained[0]) == [12, 16, 20]


def test_running_a_finished_job_again_loads_it_and_clears_only_its_own_leftovers(
    trained, folder, monkeypatch
):
    (folder / "jaxdata-step-00000024" / "arrays").mkdir(parents=True)
    (folder / "step_7").mkdir()
    monkeypatch.chdir(folder.parent)
    model = job.Net(seed=3)
    assert job.train(model, 20, checkpoint_dir="run").step == 20
    job.assert_same(job.weights(model), trained[1])
    assert names(folder) == [*names(trained[0]), "step_7"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda: {"model": job.Net(hidden=9)}, r"kernel was float32\[16, 8\], now float32\[16, 9"),
        (lambda: {"model": job.Net(dropout=0)}, r"model: drop.* now absent"),
        (lambda: {"optimizer": optax.sgd(0.1)}, "optimizer: .*ScaleByAdamState"),
        (lambda: {"optimizer": optax.adamw(1e-2)}, "another optimizer"),
        (lambda: {"optimizer": optax.adam(1e-2, mu_dtype=jnp.bfloat16)}, "optimizer: .*bfloat16"),
        (lambda: {"stream": job.data().stream(8, seed=2)}, "seed was 1, now 2"),
        (lambda: {"stream": job.data().stream(4, seed=1)}, "batch size was 8, now 4"),
        (lambda: {"stream": job.data()[::-1].stream(8, seed=1)}, "fingerprint"),
        (lambda: {"seed": 7}, "fit's seed was 0, now 7"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_left_untouched(folder, change, words):
    (folder / "jaxdata-step-00000024").mkdir()
    options = {"model": job.Net(seed=3), "loss": None, **change()}
    before, weights = contents(folder), job.weights(options["model"])
    with pytest.raises(ValueError, match=words):
        job.train(steps=30, checkpoint_dir=folder, **options)
    assert contents(folder) == before
    job.assert_same(job.weights(options["model"]), weights)


def test_restore_loads_weights_and_statistics_whatever_the_random_state(trained):
    folder, expected = trained
    before, model = contents(folder), job.Net(seed=3, dropout=0)
    jd.restore(model, folder)
    job.assert_same(job.weights(model), {k: v for k, v in expected.items() if "drop" not in k})
    assert model(np.zeros((2, 16), np.float32)).shape == (2, 3)
    assert contents(folder) == before


def test_restore_takes_one_steps_folder_and_a_model_of_shapes_only(trained):
    model = nnx.eval_shape(lambda: job.Net(dropout=0))
    jd.restore(model, trained[0] / "jaxdata-step-00000012")
    assert model.steps[...] == 12


def test_restore_refuses_another_model_and_an_empty_folder(trained, tmp_path):
    with pytest.raises(ValueError, match="another model: first.kernel"):
        jd.restore(job.Net(hidden=4), trained[0])
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        jd.restore(job.Net(), tmp_path / "nothing")
    assert names(tmp_path) == []


def test_damage_and_newer_formats_are_named(folder):
    newest = folder / "jaxdata-step-00000020"
    for path in (newest / "arrays").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(jd.DataError, match="remove .*00000020"):
        jd.restore(job.Net(), folder)
    (newest / "manifest.json").write_text('{"version": 1, "st')
    with pytest.raises(jd.DataError, match="manifest.json is damaged"):
        jd.restore(job.Net(), folder)
    (newest / "manifest.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="format version 2"):
        jd.restore(job.Net(), folder)


def test_bfloat16_empty_and_plain_arrays_survive(tmp_path):
    def build(value):
        model = job.Net()
        model.half = job.Tape(jnp.full(3, value, jnp.bfloat16))
        model.empty = job.Tape(jnp.zeros((0, 2)))
        model.plain = jnp.full(2, value > 1)
        return model

    job.train(build(1.5), 1, checkpoint_dir=tmp_path)
    jd.restore(model := build(0.0), tmp_path)
    assert model.half[...].dtype == jnp.bfloat16 and model.half[...].tolist() == [1.5] * 3
    assert model.plain.tolist() == [True, True]


def test_a_version_1_checkpoint_still_opens_and_resumes(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/checkpoint", tmp_path / "old")
    jd.restore(model := checkpoint_v1.Total(), folder)
    assert model.total[...] == checkpoint_v1.expected(3)
    result = checkpoint_v1.train(model := checkpoint_v1.Total(), folder, 5)
    assert model.total[...] == checkpoint_v1.expected(5)
    assert [entry["step"] for entry in result.history] == [1, 2, 3, 4, 5]
