"""Which folders `load` reads, and when it prepares them again."""

import json
import os
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tensorflow_datasets as tfds

import jaxdata as jd
from jaxdata._core.progress import Progress
from jaxdata._io import files
from jaxdata._sources.tfds.child.launch import _await_reply
from tests.sources.test_tfds_prepare import Numbers
from tests.sources.tfds_helpers import assert_same, builder_class, prepare, tfds_rows

pytestmark = pytest.mark.slow


def prepared(root, feature=np.int64, **splits):
    rows = {name: [{"n": n} for n in numbers] for name, numbers in splits.items()}
    return prepare(builder_class("days", {"n": feature}, rows), root)


def test_a_builder_of_several_folders_reads_as_in_tfds(tmp_path):
    days = [prepared(tmp_path / "b", train=range(7)), prepared(tmp_path / "a", train=[8], test=[9])]
    joined = tfds.builder_from_directories([day.data_dir for day in days])
    for split in ("train", "train[50%:]+test"):
        assert_same(list(jd.load(joined, split=split)), tfds_rows(joined, split))
    assert jd.load(joined).info.splits == {"train": 8, "test": 1}


def test_folders_with_other_class_names_are_refused(tmp_path):
    labels = {key: tfds.features.ClassLabel(names=list(key)) for key in ("xy", "yx")}
    folders = [prepared(tmp_path / key, it, train=[0]).data_dir for key, it in labels.items()]
    with pytest.raises(jd.DataError, match="class names of 'n'"):
        jd.load(tfds.builder_from_directories(folders))


@pytest.mark.parametrize("entry", [{"shardLengths": ["0", "0"]}, {}])
def test_a_split_without_rows_is_an_empty_dataset(tmp_path, entry):
    path = Path(prepared(tmp_path, train=[3]).data_dir, "dataset_info.json")
    info = json.loads(path.read_text())
    info["splits"].insert(0, {"name": "spare", **entry})
    path.write_text(json.dumps(info))
    spare, everything = jd.from_tfds_dir(path.parent, split=["spare", "all"])
    assert spare.column("n").tolist() == [] and spare.spec == everything.spec
    with everything.stream(2) as stream:
        stream.set_state(stream.get_state())
        assert next(stream)["n"].tolist() == [3, 3]


def test_added_data_dirs_are_searched_unless_one_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.utils.file_utils, "_REGISTERED_DATA_DIRS", set())
    tfds.core.add_data_dir(prepared(tmp_path / "a", train=[4]).data_dir_root)
    assert jd.load("days").column("n").tolist() == [4]
    with pytest.raises(FileNotFoundError):
        jd.load("days", data_dir=tmp_path, download=False)
    tfds.core.add_data_dir(prepared(tmp_path / "b", train=[5]).data_dir_root)
    with pytest.raises(ValueError, match="data_dir='"):
        jd.load("days")


def test_download_mode_prepares_again_and_a_failure_loses_nothing(tmp_path):
    first = prepare(Numbers, tmp_path, source=[1])
    mode = tfds.GenerateMode.FORCE_REDOWNLOAD
    again = {
        "download_config": tfds.download.DownloadConfig(download_mode=mode, try_download_gcs=False)
    }
    with pytest.raises(ValueError, match="download_mode"):
        jd.load(tfds.builder_from_directory(first.data_dir), **again)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        jd.load(Numbers(source=lambda: 1 / 0, data_dir=tmp_path), **again)
    assert jd.load(first).column("n").tolist() == [1]
    assert sorted(jd.load(Numbers(source=[2, 3], data_dir=tmp_path), **again).column("n")) == [2, 3]
    assert not list(tmp_path.glob("*.tfds"))


def test_a_name_with_arguments_finds_its_remote_folder(tmp_path, monkeypatch):
    monkeypatch.setitem(tfds.core.registered._DATASET_REGISTRY, "numbers", Numbers)
    folder = prepare(Numbers, tmp_path, source=[6]).data_dir
    try:
        for name in os.listdir(folder):
            files.put(Path(folder, name), f"memory://far/numbers/plain/1.0.0/{name}")
        ds = jd.load("numbers/config=plain", data_dir="memory://far")
        assert ds.column("n").tolist() == [6]  # preparing it again would give 7
    finally:
        fsspec.filesystem("memory").store.clear()


@pytest.mark.parametrize(
    ("keyword", "ours"), [("as_supervised", "supervised_keys"), ("decoders", "fields=")]
)
def test_keywords_of_tfds_point_to_ours(keyword, ours):
    with pytest.raises(TypeError, match=ours):
        jd.load("digits", **{keyword: True})


def test_a_reply_may_end_in_a_windows_newline():
    lines = [b'{"hook": 1}\r\n', b'{"progress": "half"}\r\n', b'{"result": "here"}\r\n']
    assert _await_reply(lines, Progress("", enabled=False)) == {"result": "here"}
