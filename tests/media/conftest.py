import pytest


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch, cache_dir):
    monkeypatch.chdir(tmp_path)
