import importlib.metadata
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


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
    assert float(re.findall(r"accuracy(?:':)? ([\d.]+)", text)[-1]) > 0.85


def test_the_install_cell_adds_what_is_missing_and_keeps_jax_and_tensorflow(monkeypatch):
    assert install_cell("tour") == install_cell("your_own_data")
    cell, commands = {}, []
    exec(install_cell("tour"), cell)
    colab = {"tensorflow": "2.19.0", "tensorflow-cpu": None, "simplejpeg": None}
    cell["version"] = lambda name: (
        colab[name] if name in colab else importlib.metadata.version(name)
    )

    def run(command, **_):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(ValueError, match="Set SOURCE"):
        cell["install"]("")
    cell["install"]("/content/jaxdata")
    assert commands[0] == [
        sys.executable,
        *["-m", "pip", "install", "--quiet", "--no-deps"],
        "/content/jaxdata",
    ]
    assert [word.partition(">")[0] for word in commands[1][5:] if ">" in word] == ["simplejpeg"]
    assert {"tensorflow==2.19.0", f"jax=={importlib.metadata.version('jax')}"} <= set(commands[1])
