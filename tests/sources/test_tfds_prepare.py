"""Preparing in the child process: downloads, users' builders, failures and `digits`."""

import functools
import hashlib
import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import fsspec
import numpy as np
import pytest
import tensorflow_datasets as tfds
from sklearn.datasets import load_digits

import jaxdata as jd
from jaxdata._io import files

pytestmark = pytest.mark.slow

# Integers in ArrayRecord are the one thing that TFDS prepares without TensorFlow's slow import.
SCRIPT = """
import os, pathlib, sys, time
import numpy as np, tensorflow_datasets as tfds, jaxdata as jd

SCALE = 10

class Numbers(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, **options):
        super().__init__(file_format="array_record", **options)

    def _info(self):
        features = tfds.features.FeaturesDict({"n": np.int64})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        print("noise from the builder")
        with open("children", "a") as file:
            print(os.getpid(), file=file)
        time.sleep(float(PAUSE))
        return {"train": self._generate_examples(dl_manager.download(URL))}

    def _generate_examples(self, path):
        for n in map(int, path.read_text().split()):
            yield n, {"n": n * SCALE}

URL, PAUSE = sys.argv[1:]
print(sorted(jd.load("numbers", data_dir="data").column("n").tolist()))
"""


class Numbers(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name="plain")]

    def __init__(self, *, source=(), **options):
        self.source = source
        super().__init__(file_format="array_record", **options)

    def _info(self):
        features = tfds.features.FeaturesDict({"n": np.int64})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        if isinstance(self.source, str):
            dl_manager.download(self.source)
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        numbers = self.source() if callable(self.source) else self.source or [7]
        yield from ((n, {"n": n}) for n in numbers)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "numbers.txt").write_text("3 1 2")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        thread = threading.Thread(target=httpd.serve_forever, args=(0.02,))
        thread.start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()
        thread.join()


def start_script(folder, url, pause=0):
    if not (folder / "script.py").exists():
        (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", url, str(pause)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, stdout=pipe, stderr=pipe, text=True)


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_two_runs_of_a_script_download_and_prepare_its_builder_once(tmp_path, server):
    runs = [start_script(tmp_path, f"{server}/numbers.txt", pause=1) for _ in range(2)]
    outputs = [run.communicate() for run in runs]
    assert [out for out, _ in outputs] == ["[10, 20, 30]\n"] * 2, outputs
    assert len((tmp_path / "children").read_text().split()) == 1
    shown = "".join(err for _, err in outputs)
    assert "Preparing numbers" in shown and "noise" not in shown


def test_checksums_beside_a_script_are_enforced(tmp_path, server):
    url = f"{server}/numbers.txt"
    checksum = hashlib.sha256(b"other").hexdigest()
    (tmp_path / "checksums.tsv").write_text(f"{url}\t5\t{checksum}\tnumbers.txt\n")
    _, error = start_script(tmp_path, url).communicate()
    assert "DataError: Preparing numbers failed: a download is not the file" in error


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_child_ends_with_its_parent_and_clears_up(tmp_path, server, stop):
    run = start_script(tmp_path, f"{server}/numbers.txt", pause=600)
    children = tmp_path / "children"
    wait_for(lambda: children.exists() and children.read_text())
    assert os.listdir(tmp_path / "data" / "numbers")
    run.send_signal(stop)
    run.communicate()

    def ended():
        command = ["ps", "-o", "stat=", "-p", children.read_text().strip()]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()[:1] in "Z"

    wait_for(ended)
    assert not os.listdir(tmp_path / "data" / "numbers")


def test_a_builder_instance_keeps_its_own_arguments(tmp_path):
    dataset = jd.load(Numbers(source=[4, 5], data_dir=tmp_path))
    assert sorted(dataset.column("n")) == [4, 5]


def test_a_remote_data_dir_is_filled_with_its_marker_last(monkeypatch, cache_dir):
    uploads, put = [], files.put
    monkeypatch.setattr(files, "put", lambda local, to: (uploads.append(to), put(local, to)))
    try:
        assert jd.load(Numbers, data_dir="memory://bucket/tfds").column("n").tolist() == [7]
        assert uploads[-1] == "memory://bucket/tfds/numbers/plain/1.0.0/dataset_info.json"
        assert len(jd.load("numbers", data_dir="memory://bucket/tfds", download=False)) == 1
        assert not list(cache_dir.glob("*.tfds"))
    finally:
        fsspec.filesystem("memory").store.clear()


def test_no_network_is_a_connection_error(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.socket() as deaf:  # bound but not listening, so it refuses
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/x"
        with pytest.raises(ConnectionError, match=rf"{url} \(Connection refused\). Check the net"):
            jd.load(Numbers(source=url, data_dir=tmp_path))


@pytest.mark.parametrize(
    ("source", "message"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(3), "ended with status 3")],
)
def test_a_failing_builder_is_reported_in_one_line(tmp_path, source, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        jd.load(Numbers(source=source, data_dir=tmp_path))
    assert "\n" not in str(caught.value)


def test_an_unknown_dataset_lists_near_matches(tmp_path):
    with pytest.raises(ValueError, match="no dataset 'digitz'. Did you mean 'digits'") as caught:
        jd.load("digitz", data_dir=tmp_path)
    assert "\n" not in str(caught.value)


def test_an_unknown_config_lists_near_matches(tmp_path, monkeypatch):
    monkeypatch.setitem(tfds.core.registered._DATASET_REGISTRY, "numbers", Numbers)
    with pytest.raises(ValueError, match="Did you mean 'plain'"):
        jd.load("numbers/plane", data_dir=tmp_path)


def test_a_builder_that_cannot_be_pickled_is_explained(tmp_path):
    with pytest.raises(TypeError, match="can't be sent"):
        jd.load(Numbers(source=threading.Lock(), data_dir=tmp_path))


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """The data directory, and the modules that preparing and streaming imported."""
    root = tmp_path_factory.mktemp("digits")
    code = (
        "import json, sys, jaxdata as jd\n"
        "next(jd.load('digits', data_dir=sys.argv[1]).stream(8))\n"
        "print(json.dumps(list(sys.modules)))"
    )
    return root, json.loads(subprocess.check_output([sys.executable, "-c", code, root]))


def test_preparing_and_streaming_import_no_framework(digits):
    assert not {"tensorflow", "tensorflow_datasets", "jax", "sklearn"} & set(digits[1])


def test_digits_are_those_of_scikit_learn_split_by_class(digits):
    train, test = jd.load("digits", split=["train", "test"], data_dir=digits[0])
    original = load_digits()
    ours = [(row["image"].ravel().tolist(), row["label"]) for row in [*train, *test]]
    assert sorted(ours) == sorted(zip((original.data * 15).tolist(), original.target, strict=True))
    assert np.array_equal(np.bincount(test.column("label")), np.bincount(original.target) // 5)
    assert train.spec["image"] == jd.Field((8, 8, 1), np.uint8, kind="image")
    assert "Alpaydin" in train.info.citation


def test_the_reason_survives_an_error_that_prints_a_large_example():
    from jaxdata._sources.tfds.child.main import _explain

    error = ValueError(f"Failed to encode example: {list(range(2000))} Shapes are incompatible")
    message = str(_explain("Preparing mine", error))
    assert "Failed to encode" in message and message.endswith("Shapes are incompatible")
