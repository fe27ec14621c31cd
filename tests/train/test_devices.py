"""Four simulated devices, and real processes on loopback, against one device."""

import contextlib
import pickle
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.train import job, language, scenarios
from tests.train.scenarios import STEPS

pytestmark = pytest.mark.slow

ROUNDING = 1e-4
BOTH = [
    "plain",
    "streamed",
    "iterated",
    "indivisible",
    "transfers",
    "sharded_explicit",
    "sequences",
    "recipe",
    "fsdp",
    "phased",
]


class Run:
    """Runs scenarios in `hosts` processes; `run[name]` is the list of what each one found."""

    def __init__(self, folder, hosts, devices, names):
        self.folder, self.hosts = folder, hosts
        port, logs = job.free_port(), [folder / f"host-{i}.log" for i in range(hosts)]
        with contextlib.ExitStack() as stack:
            processes = []
            for i, log in enumerate(logs):
                options = {"devices": devices, "output": stack.enter_context(log.open("w"))}
                process = job.running("scenarios", folder, hosts, i, port, *names, **options)
                processes.append(stack.enter_context(process))
            # The survivor of a killed host is ended on leaving the block, as a scheduler would.
            for process in processes[-1:] if names[-1].startswith("killed") else processes:
                self.code = process.wait(timeout=900)
        self.log = "\n".join(log.read_text()[-3000:] for log in logs)

    def __getitem__(self, name):
        paths = [self.folder / f"{name}-{i}.pickle" for i in range(self.hosts)]
        assert all(path.exists() for path in paths), self.log
        results = [pickle.loads(path.read_bytes()) for path in paths]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return scenarios.plain(tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module")
def four_devices(tmp_path_factory):
    return Run(
        tmp_path_factory.mktemp("four"), 1, 4, [*BOTH, "sharded_auto", "given_mesh", "augmented"]
    )


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    names = [*BOTH, "ended", "disagreements", "stopped", "cached", "killed"]
    return Run(tmp_path_factory.mktemp("two"), 2, 2, names)


@pytest.fixture(params=["four_devices", "two_hosts"])
def run(request):
    return request.getfixturevalue(request.param)


def assert_judged_exactly(found):
    """Compare `evaluate` and `predict` with the network worked out in NumPy."""
    w, columns = found["weights"], job.columns()
    x = columns["image"].reshape(job.ROWS, -1) / 256 @ w["first.kernel"]
    x = (x - w["norm.mean"]) / np.sqrt(w["norm.var"] + 1e-5) * w["norm.scale"] + w["norm.bias"]
    logits = np.maximum(x, 0) @ w["last.kernel"] + w["last.bias"]
    loss = -log_softmax(logits, axis=1)[columns["id"], columns["label"]].mean()
    for metrics, predicted in found["judged"]:
        np.testing.assert_allclose(predicted, logits, atol=1e-5)
        assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
        assert metrics["accuracy"] == pytest.approx((logits.argmax(1) == columns["label"]).mean())


def test_one_device_trains_on_the_streams_rows_with_noise(one):
    stream = job.data().stream(job.BATCH, seed=1)
    rows = np.stack([stream.at(step)["id"] for step in range(STEPS)])
    np.testing.assert_array_equal(one["weights"]["rows"][:STEPS], rows)
    noise = one["weights"]["noise"][:STEPS] * 256 - job.columns()["image"][rows, 0, 0, 0]
    assert noise.min() >= 0 and noise.max() < 1 and noise.std() > 0.2
    assert_judged_exactly(one)


def test_all_devices_get_the_batches_noise_and_weights_of_one(run, one):
    for found in run["plain"]:
        assert found["devices"] == 4
        job.assert_same(found["weights"], one["weights"], ROUNDING)
        assert found["history"] == [pytest.approx(e, abs=ROUNDING) for e in one["history"]]
        assert "val_loss" in found["history"][-1]


@pytest.fixture(scope="module")
def one_on_the_recipe(tmp_path_factory):
    return scenarios.recipe(tmp_path_factory.mktemp("recipe"))


def test_micro_batches_averages_logs_and_the_best_are_one_devices(run, one_on_the_recipe):
    expected = one_on_the_recipe
    for found in run["recipe"]:
        assert found["history"] == [pytest.approx(e, abs=ROUNDING) for e in expected["history"]]
        assert found["lines"] == len(found["history"])
        job.assert_same(found["ema"], expected["ema"], ROUNDING)
        job.assert_same(found["best"], expected["best"], ROUNDING)


def test_rows_are_split_over_the_data_and_fsdp_axes_together(run):
    for found in run["fsdp"]:
        assert found["piece"] == (job.BATCH // 4,)
        assert "does not divide among 4 devices" in found["refused"]
        assert found["id"] == pytest.approx(np.arange(13).mean())


def test_phases_give_all_devices_the_batches_and_weights_of_one(run, tmp_path):
    expected = scenarios.phased(tmp_path)
    for found in run["phased"]:
        job.assert_same(found["weights"], expected["weights"], ROUNDING)
        assert found["sent"] == expected["read"]
        assert "6 does not divide among 4 devices" in found["later"]


def test_a_plain_iterator_gives_global_batches(run, one):
    for weights in run["iterated"]:
        job.assert_same(weights, one["weights"], ROUNDING)


def test_hosts_stop_together_when_one_iterable_ends_and_each_sees_the_model(two_hosts, one):
    for found in two_hosts["ended"]:
        job.assert_same(found["weights"], one["weights"], ROUNDING)
        assert found["steps"] == [STEPS]
        assert found["seen"][:STEPS] == list(range(STEPS))


def test_evaluate_and_predict_count_each_row_once(run):
    for found in run["plain"]:
        assert_judged_exactly(found)


def test_each_host_reads_its_own_rows_of_a_transformed_stream(run, one):
    first = job.data().stream(job.BATCH, seed=1).at(0)["id"]
    for own, found in zip(np.split(first, run.hosts), run["streamed"], strict=True):
        for name in ("rows", "noise"):
            np.testing.assert_array_equal(found["weights"][name][:4], one["weights"][name][:4])
        assert set(found["seen"][: len(own)]) == set(own)


def assert_sharding_kept(results, one):
    for found in results:
        assert found["kept"] == [True] * 4
        job.assert_same(found["weights"], one["weights"], ROUNDING)
        assert_judged_exactly(found)


def test_weights_sharded_under_an_explicit_set_mesh_stay_so_through_checkpoints(run, one):
    assert_sharding_kept(run["sharded_explicit"], one)


def test_the_mesh_of_sharded_weights_is_used_unasked(four_devices, one):
    assert_sharding_kept(four_devices["sharded_auto"], one)


def test_augmentation_does_not_depend_on_the_sharding(four_devices):
    for name, expected in scenarios.augmented(None).items():
        np.testing.assert_allclose(four_devices["augmented"][0][name], expected, atol=1e-5)


def test_a_given_mesh_limits_the_devices(four_devices, one):
    (found,) = four_devices["given_mesh"]
    assert found["devices"] == [2, 3]
    job.assert_same(found["weights"], one["weights"], ROUNDING)
    assert_judged_exactly(found)


def test_an_indivisible_batch_names_sizes_that_divide_but_a_default_works(run):
    for found in run["indivisible"]:
        assert "4 or 8" in found["fit"] and "4 or 8" in found["to_device"]
        assert "last batch has 2 rows" in found["tail"]
        np.testing.assert_array_equal(found["default"], job.data().stream(6).at(0)["id"])


@pytest.mark.parametrize(
    ("sharding", "piece"),
    [
        ("default", (2, 4, 4, 1)),
        ("mesh", (4, 4, 4, 1)),
        ("both axes", (2, 4, 4, 1)),
        ("rows and height", (4, 2, 4, 1)),
        ("replicated", (8, 4, 4, 1)),
    ],
)
def test_to_device_gives_the_global_batch_under_any_sharding(run, sharding, piece):
    batch = job.data().stream(job.BATCH, seed=1).at(0)
    for found in run["transfers"]:
        for kind in ("stream", "list"):
            np.testing.assert_array_equal(found[sharding, kind]["image"], batch["image"])
            assert found[sharding, kind]["piece"] == piece
        own = found[sharding, "stream"]
        assert own["text"] == [f"row {i}" for i in batch["id"] if i in own["held"]]


def test_to_device_reads_only_each_hosts_rows_of_a_pass(run):
    owned = np.split(np.arange(48).reshape(6, 8), run.hosts, axis=1)
    for own, found in zip(owned, run["transfers"], strict=True):
        np.testing.assert_array_equal(np.concatenate(found["pass"]), np.arange(job.ROWS))
        # The last two rows don't divide among four devices, so every host has them.
        assert Counter(found["read"]) == Counter([*own.ravel().tolist(), 48, 49]) + found["sampled"]


def test_one_host_prints(two_hosts):
    main, other = two_hosts["plain"]
    assert "loss" in main["printed"]
    assert other["printed"] == ""


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("weights", "different weights"),
        ("stream", "the stream's seed"),
        ("seed", "hosts differ in 'seed'"),
        ("folder", "every host shares"),
        ("apart", "hosts train apart"),
    ],
)
def test_hosts_that_disagree_all_raise(two_hosts, what, words):
    for found in two_hosts["disagreements"]:
        assert words in found[what]


def test_a_stop_or_sigterm_on_one_host_stops_both(two_hosts):
    first, second = two_hosts["stopped"]
    assert first == second
    assert 8 <= first["step"] < 100 and first["code"] == 143
    assert first["jax heard it"]
    assert len(list((two_hosts.folder / "terminated").glob("*/manifest.json"))) == 1


def test_hosts_sharing_a_folder_build_a_cache_once(two_hosts):
    waiter, builder = sorted(found["decoded"] for found in two_hosts["cached"])
    assert waiter < 100 and builder >= 500
    for found in two_hosts["cached"]:
        np.testing.assert_array_equal(found["ids"], np.arange(500))


@pytest.mark.parametrize("hosts", [1, 4])
def test_a_run_killed_on_two_hosts_resumes_with_no_row_repeated_or_skipped(
    two_hosts, one, hosts, tmp_path
):
    assert two_hosts.code == -signal.SIGKILL, two_hosts.log
    shutil.copytree(two_hosts.folder / "killed", tmp_path / "killed")
    alone = hosts == 1
    results = (
        [scenarios.resumed(tmp_path)] if alone else Run(tmp_path, 4, 1, ["resumed"])["resumed"]
    )
    for found in results:
        assert 12 < found["first"] < STEPS
        job.assert_same(found["weights"], one["weights"], ROUNDING)


@pytest.fixture(scope="module")
def one_on_sequences():
    return scenarios.sequences(None)


def test_token_counts_buckets_and_batch_transforms_give_one_devices_results(run, one_on_sequences):
    for found in run["sequences"]:
        np.testing.assert_array_equal(found["sent"], one_on_sequences["sent"])
        for entry, expected in zip(found["history"], one_on_sequences["history"], strict=True):
            assert entry == pytest.approx(expected, abs=ROUNDING)


def test_a_packed_mixture_killed_on_two_hosts_resumes_on_one_and_skips_nothing(tmp_path):
    killed = Run(tmp_path, 2, 1, ["killed_packed"])
    assert killed.code == -signal.SIGKILL, killed.log
    model, stream, steps = language.Bigram(), language.packed_mixture(), []
    options = {"checkpoint_dir": tmp_path / "packed", "callback": lambda s, _: steps.append(s)}
    language.train(model, stream, loss=language.taping_loss, **options)
    assert steps[0] == 16
    expected = [stream.at(step)["tokens"] for step in range(language.STEPS)]
    np.testing.assert_array_equal(model.seen[...], expected)
