import json

import numpy as np
import pytest
from PIL import Image

from jaxdata._cli import main


class Command:
    """Runs `jaxdata` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words, status=0):
        code = main([str(word) for word in words])
        self.out, self.err = self._capsys.readouterr()
        assert code == status, self.err
        return self.out

    def json(self, *words, status=0):
        return json.loads(self(*words, "--json", status=status))

    def error(self, *words, status=1):
        assert self(*words, status=status) == ""
        (line,) = self.err.splitlines()
        return line


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture
def make_photos(tmp_path):
    """Writes noisy 12x16 pictures that are red, green or blue as their folder says."""

    def make(name="photos", classes=("green", "red"), count=10):
        random = np.random.default_rng(count)
        for colour in classes:
            (tmp_path / name / colour).mkdir(parents=True)
            for i in range(count):
                pixels = random.integers(0, 100, (12, 16, 3), dtype=np.uint8)
                pixels[..., ("red", "green", "blue").index(colour)] += 150
                Image.fromarray(pixels).save(tmp_path / name / colour / f"{i}.png")
        return tmp_path / name

    return make


@pytest.fixture
def iris(tmp_path):
    from sklearn.datasets import load_iris

    data = load_iris(as_frame=True)
    frame = data.data.assign(variety=data.target_names[data.target])
    frame.to_csv(tmp_path / "iris.csv", index_label="Id")
    return frame
