"""What each release stored opens here, and gives the batches that it gave there."""

import json
import shutil

import pytest

from tests.released import kinds, kinds_v2, kinds_v3

SAVED = json.loads((kinds.V1 / "streams.json").read_text())


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return shutil.copytree(kinds.V1 / "kept", tmp_path_factory.mktemp("released") / "kept")


@pytest.fixture(scope="module")
def streams(kept):
    return kinds.streams(kept)


@pytest.mark.parametrize("name", SAVED)
def test_a_version_1_state_resumes_with_the_released_batches(streams, name):
    stream, saved = streams[name], SAVED[name]
    stream.set_state(saved["state"])
    assert kinds.digest(next(stream)) == saved["next"]
    assert kinds.digest(stream.at(kinds.FAR)) == saved["far"]


def test_version_1_caches_are_neither_rebuilt_nor_changed(streams, kept):
    assert streams.keys() == SAVED.keys()
    assert contents(kept) == contents(kinds.V1 / "kept")


def test_a_version_1_state_resumes_on_caches_built_anew(tmp_path):
    for name, stream in kinds.streams(tmp_path).items():
        stream.set_state(SAVED[name]["state"])
        assert kinds.digest(next(stream)) == SAVED[name]["next"], name


@pytest.mark.slow
@pytest.mark.parametrize(("release", "folder"), [(kinds_v2, kinds_v2.V2), (kinds_v3, kinds_v3.V3)])
def test_later_states_resume_on_caches_that_are_neither_rebuilt_nor_changed(
    tmp_path, release, folder
):
    kept = shutil.copytree(folder / "kept", tmp_path / "kept")
    streams = release.streams(kept)
    for name, saved in json.loads((folder / "streams.json").read_text()).items():
        stream = streams.pop(name)
        stream.set_state(saved["state"])
        assert kinds.digest(next(stream)) == saved["next"], name
        assert kinds.digest(stream.at(kinds.FAR)) == saved["far"], name
    assert not streams and contents(kept) == contents(folder / "kept")
