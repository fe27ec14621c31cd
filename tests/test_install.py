import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def test_an_installed_wheel_prepares_and_trains_from_another_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "jaxdata", source / "jaxdata")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
    subprocess.run(pip, check=True)
    assert (site / "jaxdata" / "py.typed").exists()
    environment = os.environ | {"PYTHONPATH": str(site), "TFDS_DATA_DIR": str(tmp_path / "data")}
    command = [site / "bin" / "jaxdata", "train", "--json"]
    report = json.loads(subprocess.check_output(command, env=environment, cwd=tmp_path))
    assert report["test_accuracy"] > 0.9
