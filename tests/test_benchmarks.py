"""The benchmark's bookkeeping. Nothing here is timed."""

import json
import sys
from pathlib import Path

import pytest
from PIL import Image

import jaxdata as jd
from benchmarks import data, run

pytestmark = pytest.mark.slow


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs the crop work without TensorFlow, on given figures in place of timings."""

    def call(*figures):
        answers = iter(figures)
        monkeypatch.setattr(run, "find_spec", lambda module: None)
        monkeypatch.setattr(run, "measure", lambda *_: next(answers))
        monkeypatch.setattr(run, "_machine", lambda _: {})
        (tmp_path / "data" / "jpeg").mkdir(parents=True)
        (tmp_path / "data" / "jpeg" / "done").write_text(str(tmp_path.resolve()))
        flags = ["--only", "crop", "--out", str(tmp_path), "--photos", str(tmp_path)]
        monkeypatch.setattr(sys, "argv", ["run", *flags])
        monkeypatch.chdir(Path(run.__file__).parents[1])
        run.main()

    return call


def test_medians_are_reported_and_a_missing_peer_is_absent(report, tmp_path):
    # Two untimed runs, then the two cases forwards, backwards and forwards.
    report(*({"rate": rate, "memory": 1} for rate in (0, 0, 10, 1, 2, 90, 20, 3)))
    tables = (tmp_path / "results.md").read_text()
    assert "| jaxdata | 20 | 10 to 90 |" in tables and "1 thread | 2 | 1 to 3 |" in tables
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert results["crop"]["tuned tf.data"] == "absent: no tensorflow"
    assert Image.open(tmp_path / "results.png").format == "PNG"


def test_a_failed_pipeline_fails_the_run(report):
    with pytest.raises(SystemExit, match="failed"):
        report(*["failed with status 1"] * 4)


def test_jpegs_are_cut_again_from_other_photographs(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "JPEGS", 4)
    for grey in (0, 255):
        photos = tmp_path / str(grey)
        photos.mkdir()
        Image.new("L", (60, 80), grey).save(photos / "a.JPEG")
        (photos / "._a.jpg").write_bytes(b"a resource fork")
        data.make(tmp_path, photos, "jpeg")
        images = jd.from_tfrecords(tmp_path / "jpeg" / "train-*", cache=False).column("image")
        assert images.shape == (4, 375, 500, 3) and (images == grey).all()
