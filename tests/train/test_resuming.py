"""What a resumed run takes from its caller, and the steps that a failed one keeps."""

import os
import shutil
import signal
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from jaxdata._train.checkpoints import folders, snapshot
from jaxdata._train.loop import logs
from tests.train import toys
from tests.train.test_checkpoint import saved_steps, small_run
from tests.train.toys import assert_same, data, fit, linear

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Nothing was trained")]
injected = optax.inject_hyperparams(optax.sgd)


def slope(model, batch, key):
    """Each step of SGD lowers the first bias by the learning rate."""
    return jnp.broadcast_to(model.bias[0], batch["y"].shape)


def descend(folder, steps, rate, halve_at=None):
    optimizer = nnx.Optimizer(model := linear(), injected(rate), wrt=nnx.Param)

    def halve(step, metrics):
        if step == halve_at:
            optimizer.opt_state.hyperparams["learning_rate"][...] /= 2

    small_run(folder, steps, optimizer, model, loss=slope, log_every=1, callback=halve)
    return -float(model.bias[0])


def test_an_injected_rate_is_the_callers_if_that_changed_and_else_the_runs(tmp_path):
    assert descend(tmp_path, 2, 8.0, halve_at=1) == 8 + 4
    assert descend(tmp_path, 3, 8.0) == 8 + 4 + 4
    assert descend(tmp_path, 5, 1.0, halve_at=4) == 16 + 1 + 0.5
    assert descend(tmp_path, 6, 1.0) == 17.5 + 0.5


def test_without_a_record_of_the_given_rate_only_a_callback_can_have_moved_it(tmp_path):
    descend(tmp_path / "a", 2, 8.0, halve_at=1)
    manifest = folders.read_manifest(newest := tmp_path / "a" / "jaxdata-step-00000002")
    del manifest["hyperparameters"]  # as before version 3
    folders.commit(newest, manifest)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert descend(tmp_path / "a", 3, 8.0) == 12 + 4
    small_run(tmp_path / "b", 3, injected(1.0), model := linear(), loss=slope)
    assert model.bias[0] == -(12 + 1)


def test_a_rate_set_on_a_used_optimizer_is_used_and_becomes_the_runs(tmp_path):
    optimizer = small_run(tmp_path, 1, injected(8.0), model := linear(), loss=slope).optimizer
    optimizer.opt_state.hyperparams["learning_rate"][...] = 2.0
    small_run(tmp_path, 2, optimizer, model, loss=slope)
    assert descend(tmp_path, 3, 8.0) == 8 + 2 + 2


def test_a_rate_changes_for_an_optimizer_inside_the_model(tmp_path):
    class Owner(nnx.Module):
        def __init__(self, rate):
            self.net = linear()
            self.optimizer = nnx.Optimizer(self.net, injected(rate), wrt=nnx.Param)

    def step(model, _, batch, key):
        model.optimizer.update(model.net, nnx.grad(lambda net: net.bias[0])(model.net))
        return {}

    for steps, rate in [(1, 8.0), (2, 1.0)]:
        model = Owner(rate)
        fit(model, None, data().stream(8), steps=steps, train_step=step, checkpoint_dir=tmp_path)
    assert model.net.bias[0] == -9


@pytest.mark.parametrize(
    ("tx", "ema"), [(optax.sgd(2.0), 0.9), (optax.contrib.schedule_free_sgd(2.0, b1=0.5), None)]
)
def test_the_best_checkpoint_gives_the_averaged_weights_that_won(tmp_path, tx, ema):
    options = {"validation": data(seed=1), "eval_every": 3, "keep_best": "val_loss", "ema": ema}
    small_run(tmp_path, 3, tx, **options)
    history = small_run(tmp_path, 9, tx, **options).history
    jd.restore(model := linear(), tmp_path, best=True)
    score = toys.row_losses(model, toys.arrays(seed=1))[0].mean()
    assert score == pytest.approx(min(entry["val_loss"] for entry in history), rel=1e-5)


def test_the_best_by_a_training_metric_gives_the_training_weights(tmp_path):
    small_run(tmp_path, 3, model=(model := linear()), ema=0.9, keep_best="loss")
    jd.restore(best := linear(), tmp_path, best=True)
    assert_same(best, model)


def test_a_finished_run_is_scored_on_the_validation_data_that_it_is_given(tmp_path):
    for seed in (1, 2):
        options = {"model": linear(), "validation": data(seed=seed), "eval_every": 2}
        result = small_run(tmp_path, 2, **options)
    score = toys.row_losses(options["model"], toys.arrays(seed=2))[0].mean()
    assert result.history[-1]["val_loss"] == pytest.approx(score, rel=1e-5)


@pytest.mark.parametrize("name", ["hidden=[8, 4]", "a*b?"])
def test_a_folder_may_have_glob_characters(tmp_path, name):
    small_run(tmp_path / name / "run", 2)
    small_run(tmp_path / name / "run", 4)
    small_run(tmp_path / "plain", 4, model=(expected := linear()))
    for folder in (tmp_path / name / "run", shutil.move(tmp_path / "plain", tmp_path / "[moved]")):
        jd.restore(model := linear(), folder)
        assert_same(model, expected)


def test_a_folder_that_orbax_cannot_take_is_refused_before_any_step(tmp_path):
    with pytest.raises(ValueError, match="glob pattern"):
        small_run(tmp_path / "10**3", 2, callback=pytest.fail)


def test_a_save_that_cannot_be_loaded_does_not_count_and_prunes_nothing(tmp_path, monkeypatch):
    small_run(folder := tmp_path / "[a]", 2)
    # Orbax then skips a part of its work, and reports success.
    monkeypatch.setattr(snapshot, "glob", type("Glob", (), {"has_magic": lambda path: False}))
    with pytest.raises(OSError, match="written but can't be loaded"):
        small_run(folder, 4, keep_checkpoints=1)
    assert saved_steps(folder) == [2]


class Faulty:
    """Calls `fault`, if there is one, instead of giving the first row of step 5."""

    def __init__(self, fault=None):
        self.fault, self.rows = fault, toys.arrays(80)

    def __len__(self):
        return 80

    def __getitem__(self, i):
        row = {name: column[i] for name, column in self.rows.items()}
        return row | self.fault() if i == 41 and self.fault else row


def unplug(*_):
    raise OSError("unplugged")


def run(folder, fault=None, **options):
    stream, model = jd.Dataset(Faulty(fault)).stream(8, shuffle=False), toys.Net()
    options |= {"steps": 8, "log_every": 4, "checkpoint_dir": folder}
    return model, fit(model, optax.sgd(0.1), stream, **options).history


def assert_resumes_as_if_unbroken(folder, step):
    assert saved_steps(folder) == [step]
    (model, history), (expected, whole) = run(folder), run(None)
    assert_same(model, expected)
    assert history == whole


@pytest.mark.parametrize(
    ("options", "error", "step"),
    [
        ({"fault": unplug}, OSError, 5),
        ({"fault": lambda: {"y": np.int64(7)}}, ValueError, 4),
        ({"fault": lambda: {"X": np.full(4, np.nan, "float32")}}, FloatingPointError, 4),
        ({"callback": unplug}, OSError, 4),
    ],
)
def test_the_finished_steps_are_saved_before_an_error(tmp_path, options, error, step):
    with pytest.raises(error):
        run(tmp_path, **options)
    assert_resumes_as_if_unbroken(tmp_path, step)


def test_the_finished_steps_are_saved_before_an_error_of_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(logs.Logs, "write", unplug)
    with pytest.raises(OSError, match="unplugged"):
        run(tmp_path, log_dir=tmp_path / "logs")
    assert_resumes_as_if_unbroken(tmp_path, 4)


def test_the_finished_steps_are_saved_before_an_error_of_validation(tmp_path):
    held_out = jd.Dataset(Faulty(unplug))
    with pytest.raises(OSError, match="unplugged"):
        small_run(tmp_path, 8, validation=held_out, eval_every=4, eval_batch_size=2)
    assert saved_steps(tmp_path) == [4]


def test_steps_on_labels_of_minus_and_plus_one_are_not_saved(tmp_path):
    stream = data(y=np.arange(50) % 2 * 2 - 1).stream(8)
    with pytest.raises(ValueError, match="-1"):
        fit(linear(), optax.sgd(0.1), stream, steps=4, checkpoint_dir=tmp_path)
    assert saved_steps(tmp_path) == []


def test_a_run_that_fails_at_once_leaves_no_checkpoint_to_bind_the_next(tmp_path):
    with pytest.raises(OSError, match="unplugged"):
        small_run(tmp_path, 8, loss=unplug)
    assert saved_steps(tmp_path) == []


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_and_ends_a_run_that_waits_for_a_batch(tmp_path, number, error):
    freed, main = threading.Event(), threading.get_ident()

    def signal_soon(step, metrics):
        threading.Timer(2, signal.pthread_kill, (main, number)).start()

    try:
        with pytest.raises(error) as stop:
            run(tmp_path, lambda: freed.wait(60) or unplug(), callback=signal_soon)
    finally:
        freed.set()
    assert getattr(stop.value, "code", 143) == 143
    assert_resumes_as_if_unbroken(tmp_path, 5)


@pytest.mark.parametrize(("options", "size"), [({}, 4), ({"eval_batch_size": 16}, 16)])
def test_validation_takes_a_micro_batch_at_a_time_unless_told(options, size):
    sizes = set()

    def loss(model, batch, key):
        sizes.add(len(batch["X"]))
        return slope(model, batch, key)

    options = options | {"loss": loss, "accumulate": 2, "validation": data(seed=1)}
    small_run(None, 1, **options)
    assert sizes == {4, size}


def other_dropout():
    model = toys.Net()
    model.drop.rate = 0.1
    return model


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda: {"tx": optax.sgd(0.2)}, "'optimizer'"),
        (lambda: {"model": other_dropout()}, "'model'"),
        (lambda: {"preprocess": toys.jitter}, "'preprocess'"),
        (lambda: {"accumulate": 2}, "'accumulate'"),
        (lambda: {"steps": 1}, "'steps'"),
    ],
)
def test_a_finished_run_refuses_other_settings_which_it_takes_with_more_steps(
    tmp_path, change, words
):
    small_run(tmp_path, 2, model=toys.Net())
    with pytest.raises(ValueError, match=f"step 2 with other {words}.*steps=0"):
        small_run(tmp_path, **{"steps": 2, "model": toys.Net()} | change())
    for steps, reached in [(0, 2), (3, 3)]:
        options = {"model": toys.Net()} | change() | {"steps": steps}
        assert small_run(tmp_path, **options).step == reached


def scaled(factor):
    unseeded = np.random.default_rng()
    return lambda row, rng: unseeded and row | {"X": row["X"] * factor}


def noisy(row, rng):
    return row | {"X": row["X"] + np.random.default_rng().random(dtype="float32")}


@pytest.mark.parametrize("argument", ["transform", "batch_transform"])
def test_a_finished_run_refuses_a_transform_that_gives_other_values(tmp_path, argument):
    def run(folder, transform):
        stream = data().stream(16, **{argument: transform})
        return toys.fit(linear(), optax.sgd(0.1), stream, steps=2, checkpoint_dir=tmp_path / folder)

    assert run("a", scaled(2)).history == run("a", scaled(2)).history
    with pytest.raises(ValueError, match="step 2 with other 'transform'.*steps=0"):
        run("a", scaled(3))
    assert run("b", noisy).history == run("b", noisy).history


def test_a_script_of_two_stages_can_be_run_again(tmp_path):
    for _ in range(2):
        for steps, rate in [(1, 8.0), (3, 1.0)]:
            small_run(tmp_path, steps, optax.sgd(rate), model := linear(), loss=slope)
        assert model.bias[0] == -10


def test_a_micro_batch_needs_a_row_for_each_device():
    code = (
        "import jax; jax.config.update('jax_num_cpu_devices', 4)\n"
        "from tests.train.test_checkpoint import small_run; small_run(None, 1, accumulate=4)"
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment)
    assert b"fewer rows than the 4 devices" in done.stderr and b"accumulate=2" in done.stderr
