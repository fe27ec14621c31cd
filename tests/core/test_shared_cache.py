"""The shared cache: notes, checksums, its size limit, and what killed processes leave."""

import hashlib
import os

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._core.cache import notes
from jaxdata._core.cache.folder import NOTES
from jaxdata._io.files import file_version


def test_a_file_is_checksummed_once_until_it_changes(tmp_path, monkeypatch):
    path, content = tmp_path / "data", np.random.default_rng(0).bytes(1 << 20)
    path.write_bytes(content)
    before = file_version(str(path))
    assert notes.file_checksum(before) == hashlib.sha256(content).hexdigest()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert notes.file_checksum(before) == hashlib.sha256(content).hexdigest()

    (tmp_path / "new").write_bytes(content[::-1])
    os.utime(tmp_path / "new", ns=(before.modified, before.modified))
    (tmp_path / "new").replace(path)
    assert notes.file_checksum(file_version(str(path))) == hashlib.sha256(content[::-1]).hexdigest()
    path.unlink()
    with pytest.raises(jd.DataError, match="has changed since it was opened"):
        notes.file_checksum(before)


def test_a_damaged_note_is_no_note(cache_dir):
    notes.write_note(["key"], {"count": 12})
    assert notes.read_note(["key"]) == {"count": 12}
    (path,) = (cache_dir / NOTES).iterdir()
    path.write_text(path.read_text().replace(": 12", ": 13"))
    assert notes.read_note(["key"]) is None
