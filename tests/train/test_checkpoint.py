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
from tests.train import checkpoint_v1, checkpoint_v2, job, toys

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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
    (newest / "manifest.json").write_text('{"version": 4}')
    with pytest.raises(ValueError, match="format version 4"):
        jd.restore(job.Net(), folder)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_version_2_checkpoint_still_opens_with_its_class_names_and_resumes(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/checkpoint", tmp_path / "old")
    jd.restore(model := checkpoint_v1.Total(), folder)
    assert model.total[...] == checkpoint_v1.expected(3)
    swapped = checkpoint_v2.data(("high", "low"))
    assert jd.evaluate(model, swapped, loss=lambda m, b, key: b["y"]) == {"loss": 0.25}
    checkpoint_v2.train(model := checkpoint_v1.Total(), folder, 5)
    assert model.total[...] == checkpoint_v1.expected(5)


def test_a_version_3_checkpoint_still_opens_and_resumes(tmp_path):
    """The run of checkpoint_v2.py, written in that format."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/v3/checkpoint", tmp_path / "old")
    jd.restore(model := checkpoint_v1.Total(), folder)
    assert model.total[...] == checkpoint_v1.expected(3)
    checkpoint_v2.train(model := checkpoint_v1.Total(), folder, 5)
    assert model.total[...] == checkpoint_v1.expected(5)


def test_a_flipped_bit_in_any_file_is_refused_and_changes_no_weight(folder):
    newest, model, places = folder / "jaxdata-step-00000020", job.Net(seed=3), random.Random(0)
    before, files = job.weights(model), [path for path in newest.rglob("*") if path.is_file()]
    assert len(files) > 4
    for path in files:
        if not (sound := path.read_bytes()):
            continue
        at = sound.index(b'"loss": ') + 8 if path == newest / "manifest.json" else None
        at = at or places.randrange(len(sound))
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 2]) + sound[at + 1 :])
        for load in (jd.restore, lambda model, folder: job.train(model, 30, checkpoint_dir=folder)):
            with pytest.raises(jd.DataError, match="is damaged.*remove .*00000020") as refusal:
                load(model, folder)
            assert refusal.value.path == str(path)
        path.write_bytes(sound)
    job.assert_same(job.weights(model), before)


def small_run(folder, steps, tx=None, model=None, **options):
    model, tx = model or toys.linear(), tx or optax.sgd(0.1)
    return toys.fit(model, tx, toys.data().stream(8), steps=steps, checkpoint_dir=folder, **options)


@pytest.mark.slow
def test_a_folder_in_use_is_refused_until_its_run_ends_however_it_does(tmp_path):
    def start_another(step, metrics):
        small_run(tmp_path, 9)

    with pytest.raises(ValueError, match="in use by another run"):
        small_run(tmp_path, 2, callback=start_another)
    assert saved_steps(tmp_path) == [2]
    assert small_run(tmp_path, 3).step == 3


def test_a_run_beyond_the_locks_reach_is_noticed_by_its_checkpoint(tmp_path, trained):
    def save_from_elsewhere(step, metrics):
        shutil.copytree(trained[0] / "jaxdata-step-00000012", tmp_path / "jaxdata-step-00000012")

    with pytest.raises(ValueError, match="in use by another run"):
        small_run(tmp_path, 2, callback=save_from_elsewhere)
    assert saved_steps(tmp_path) == [12]


@pytest.mark.parametrize("steps", [20, 0])
def test_a_finished_run_loads_and_says_that_it_trained_nothing(trained, folder, steps):
    with pytest.warns(UserWarning, match="Nothing was trained: the checkpoint is at step 20"):
        result = job.train(model := job.Net(seed=3), steps, checkpoint_dir=folder)
    assert result.step == 20
    job.assert_same(job.weights(model), trained[1])


def test_sigterm_before_the_first_step_saves_and_exits(tmp_path):
    def terminate(batch, key):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)
        return batch

    with pytest.raises(SystemExit) as stop:
        small_run(tmp_path, 9, validation=toys.data(seed=1), preprocess=terminate)
    assert (stop.value.code, saved_steps(tmp_path)) == (143, [0])


@pytest.mark.slow
def test_a_full_disk_names_the_folder_and_spares_earlier_checkpoints(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(step, metrics):
        if step == 2:
            jd.restore(nnx.clone(model), tmp_path)  # which waits for the save of step 1
            model.table[...] += 1  # or it would not be written again
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))

    model = toys.linear()
    model.table = nnx.Variable(jnp.asarray(np.random.default_rng(0).random(1 << 20, np.float32)))
    options = {"log_every": 1, "checkpoint_every": 1, "callback": fill_the_disk}
    try:
        with pytest.raises(OSError, match="Make room") as refusal:
            small_run(tmp_path, 2, model=model, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert refusal.value.filename == str(tmp_path / "jaxdata-step-00000002")
    assert saved_steps(tmp_path) == [1]


@pytest.mark.slow
def test_a_gs_folder_saves_resumes_and_restores_without_tensorflow():
    with job.running("bucket") as process:
        output = process.communicate(timeout=600)[0]
    assert output.splitlines()[-1] == f"{checkpoint_v1.expected(4)} 4", output
