import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sysconfig
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[1]
EXPERIMENTS = PROJECT / "experiments"
NEEDS = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
PINS = (PROJECT / "scripts/colab-requirements.txt").read_text()
COLAB = dict(re.findall(r"^(\S+)==(\S+)", PINS, re.M))
PLUGINS = {"cuda12": "jax-cuda12-plugin", "cuda13": "jax-cuda13-plugin", "tpu": "libtpu"}
SHOWN = {"tour": "the same guesses: True", "your_own_data": "learns: b"}


def read(name):
    return nbformat.read(EXPERIMENTS / f"{name}.ipynb", as_version=4)


def install_cell(name):
    (cell,) = [cell for cell in read(name).cells if "install" in cell.metadata.get("tags", [])]
    return cell.source


@pytest.mark.parametrize(("name", "pictures"), [("tour", 5), ("your_own_data", 1)])
def test_a_notebook_runs_offline_draws_and_learns(name, pictures, tmp_path, monkeypatch):
    notebook = read(name)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    monkeypatch.delenv("MPLBACKEND")
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "TMPDIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as sockets:
        kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        resources = {"metadata": {"path": tmp_path}}
        NotebookClient(notebook, kernel, timeout=600, resources=resources).execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    text = " ".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
    assert "is installed" in text
    assert "Warning" not in text
    assert SHOWN[name] in text
    assert float(re.findall(r"accuracy(?:':)? ([\d.]+)", text)[-1]) > 0.85


def write_wheel(folder, name, version, requires=()):
    """A wheel of one empty module."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Provides-Extra: {extra}" for extra in PLUGINS]
    lines += [f"Requires-Dist: {need}" for need in requires]
    files = {
        f"{module}.py": "",
        f"{info}/METADATA": "\n".join(lines),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        f"{info}/top_level.txt": module,
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    path = folder / f"{module}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


class Runtime:
    """Real pip, offline, among empty packages with Colab's versions and jaxdata's requirements.

    Everything has a release 9998. JAX also has 9999, which, like the newest real JAX, needs a newer
    NumPy than Colab's. scripts/check_colab.py checks the real packages.
    """

    def __init__(self, folder, packages):
        self.folder, self.index = folder, folder / "index"
        self.index.mkdir()
        venv.create(folder / "venv", symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        (self.site / "pip").symlink_to(Path(importlib.util.find_spec("pip").origin).parent)
        for name, version in packages.items():
            with zipfile.ZipFile(write_wheel(self.index, name, version)) as wheel:
                wheel.extractall(self.site)
        for name in {Requirement(need).name for need in NEEDS} - {"jax"}:
            write_wheel(self.index, name, "9998")
        write_wheel(self.index, "tensorflow-metadata", "1.17.3")
        for version, numpy in [("9998", "numpy>=2"), ("9999", "numpy>=9998")]:
            extras = [f"{name}=={version}; extra == '{extra}'" for extra, name in PLUGINS.items()]
            write_wheel(self.index, "jax", version, [f"jaxlib=={version}", numpy, *extras])
            for name in ["jaxlib", *PLUGINS.values()]:
                write_wheel(self.index, name, version)

    def versions(self):
        return {d.name: d.version for d in importlib.metadata.distributions(path=[str(self.site)])}

    def run_cell(self, needs=NEEDS, imported="numpy"):
        """What the cell printed, errors included. With `needs=None`, SOURCE stays empty."""
        code = f"import {imported}\n{install_cell('tour')}"
        if needs:
            needs = [*needs, "absent; extra == 'tpu'"]
            source = str(write_wheel(self.folder, "jaxdata", "1", needs))
            code = code.replace('SOURCE = ""', f"SOURCE = {source!r}")
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "PYTHONPATH"))}
        env.update(PIP_CONFIG_FILE=os.devnull, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(self.index))
        command = [self.folder / "venv/bin/python", "-c", code]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        return done.stdout if done.returncode == 0 else done.stderr


def test_the_notebooks_share_one_install_cell():
    assert (
        install_cell("tour")
        == install_cell("your_own_data")
        == install_cell("../benchmarks/accelerator")
    )


@pytest.mark.parametrize("plugin", PLUGINS.values())
def test_on_colab_the_cell_upgrades_jax_with_its_plugin_and_keeps_tensorflow(plugin, tmp_path):
    colab = COLAB | {plugin: "0.7.2"}
    runtime = Runtime(tmp_path, colab)
    assert runtime.run_cell() == "jaxdata is installed\n"
    upgraded = dict.fromkeys(["flax", "jax", "jaxlib", plugin], "9998")
    added = {Requirement(need).name: "9998" for need in NEEDS}
    del added["tensorflow-cpu"], added["opencv-python-headless"]
    others = {"jaxdata": "1", "tensorflow-metadata": "1.17.3"}
    assert runtime.versions() == added | colab | upgraded | others


def test_the_cell_adds_tensorflow_and_opencv_where_there_are_none(tmp_path):
    runtime = Runtime(tmp_path, {"numpy": "2.1.3", "tensorflow-datasets": "4.9.10"})
    assert runtime.run_cell() == "jaxdata is installed\n"
    names = runtime.versions().keys()
    assert len(names & {"tensorflow", "tensorflow-cpu"}) == 1
    assert "opencv-python-headless" in names
    assert not names & set(PLUGINS.values())


def test_the_cell_asks_for_a_restart_if_it_replaced_an_imported_package(tmp_path):
    runtime = Runtime(tmp_path, COLAB)
    assert "run again: ['jax'] changed" in runtime.run_cell(imported="numpy, jax")
    assert runtime.run_cell(needs=None, imported="jax") == "jaxdata is installed\n"


def test_a_cell_that_cannot_resolve_says_why_and_installs_nothing(tmp_path):
    runtime = Runtime(tmp_path, COLAB)
    assert "ResolutionImpossible" in runtime.run_cell(needs=["jax>=9999"])
    assert runtime.versions() == COLAB
    (tmp_path / "jaxdata").mkdir()  # an uploaded project folder is not an installed package
    assert "ValueError: Set SOURCE" in runtime.run_cell(needs=None)
