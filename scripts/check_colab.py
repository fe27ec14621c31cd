"""Builds an environment from Colab's package versions, and runs the notebooks in it.

Each notebook starts from Colab's versions and installs this checkout with its own install cell.
Needs Linux, Python 3.13 and `uv` on the PATH. A second run in the same folder reuses the
environment. The notebooks run on the CPU.

    python scripts/check_colab.py ../colab-env --plugins cuda12 cuda13 tpu

`--plugins` also has pip resolve the cell's requirements beside each old plugin, and checks that the
plugin would match `jaxlib`. That is a dry run, which needs no GPU or TPU.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((PROJECT / "experiments").glob("*.ipynb"))
# What Colab's JAX 0.7.2 comes with on an accelerator.
PLUGINS = {
    "cuda12": ["jax-cuda12-plugin==0.7.2", "jax-cuda12-pjrt==0.7.2"],
    "cuda13": ["jax-cuda13-plugin==0.7.2", "jax-cuda13-pjrt==0.7.2"],
    "tpu": ["libtpu==0.0.23"],
}
# Colab's kernel loads libraries like these before the first cell runs.
STARTUP = "import google.auth, google.protobuf, matplotlib.pyplot, numpy, pandas, PIL.Image"
READ_WITH_TENSORFLOW = """
import glob, os, tensorflow as tf, tensorflow_datasets as tfds
(folder,) = glob.glob(os.environ["TFDS_DATA_DIR"] + "/digits/*.*.*")
rows = sum(1 for _ in tfds.builder_from_directory(folder).as_dataset(split="all"))
assert rows == 1797, rows
print(f"  TensorFlow {tf.__version__} reads the {rows} rows that TFDS prepared")
"""


def run(*command: str | Path, cwd: Path | None = None, **variables: str) -> str:
    """Runs a command, out of reach of the caller's Python settings, and returns its output."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "MPLBACKEND"))}
    env |= {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true", **variables}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout


def build(folder: Path, interpreter: str) -> Path:
    """Makes the environment, or puts it back to Colab's versions. Returns its Python."""
    python, lock = folder / "venv/bin/python", folder / "requirements.lock"
    if not python.exists():
        run("uv", "venv", "--python", interpreter, folder / "venv")
    pins = Path(__file__).with_name("colab-requirements.txt")
    run("uv", "pip", "compile", "--python", python, pins, "--output-file", lock)
    run("uv", "pip", "sync", "--python", python, lock)
    return python


def versions(python: Path) -> dict[str, str]:
    """The installed packages."""
    listed = json.loads(run("uv", "pip", "list", "--python", python, "--format=json"))
    return {package["name"]: package["version"] for package in listed}


def install_cell(notebook: dict) -> dict:
    """The cell that installs jaxdata."""
    (cell,) = [c for c in notebook["cells"] if "install" in c["metadata"].get("tags", [])]
    return cell


def check_notebook(python: Path, path: Path, scratch: Path) -> None:
    """Runs a notebook in one kernel, and checks what it installed and that it learned."""
    notebook = json.loads(path.read_text())
    cell = install_cell(notebook)
    code = "".join(cell["source"]).replace('SOURCE = ""', f"SOURCE = {str(PROJECT)!r}")
    cell["source"] = f"{STARTUP}\n{code}"
    copy = scratch / path.name
    copy.write_text(json.dumps(notebook))
    folders = ["TFDS_DATA_DIR", "JAXDATA_CACHE_DIR", "IPYTHONDIR", "JUPYTER_DATA_DIR"]
    variables = {name: str(scratch / name.lower()) for name in folders}

    before = versions(python)
    run(python.with_name("jupyter-execute"), "--inplace", copy, cwd=scratch, **variables)
    changed = dict(sorted(versions(python).items() - before.items()))
    print("  installed", ", ".join(f"{name} {version}" for name, version in changed.items()))
    if any(re.fullmatch(r"numpy|tensorflow(-cpu)?|opencv.*", name) for name in changed):
        raise SystemExit("The install cell must keep Colab's NumPy, TensorFlow and OpenCV.")

    outputs = [o for c in json.loads(copy.read_text())["cells"] for o in c.get("outputs", [])]
    text = " ".join("".join(o.get("text") or o["data"].get("text/plain", "")) for o in outputs)
    accuracy = float(re.findall(r"accuracy(?:':)? ([\d.]+)", text)[-1])
    print(f"  accuracy {accuracy:.3f}")
    if accuracy <= 0.85 or "Warning" in text:
        raise SystemExit(f"{path.name} warned, or its accuracy is not above 0.85:\n{text}")
    if path.stem == "tour":
        print(run(python, "-c", READ_WITH_TENSORFLOW, cwd=scratch, **variables), end="")


def check_plugin(python: Path, extra: str, folder: Path) -> None:
    """Has pip resolve the cell's requirements beside an old plugin, without installing them."""
    run("uv", "pip", "install", "--python", python, "--no-deps", "-t", folder, *PLUGINS[extra])
    cell = "".join(install_cell(json.loads(NOTEBOOKS[0].read_text()))["source"])
    functions = cell.partition("\nif SOURCE:")[0]
    needs = f"requirements({str(PROJECT)!r}, versions())"
    code = f"{functions}\nprint(pip_install('--dry-run', '--report=-', *{needs}))"
    report = json.loads(run(python, "-c", code, cwd=folder, PYTHONPATH=str(folder)))
    plan = {p["metadata"]["name"]: p["metadata"] for p in report["install"]}
    names = [pin.partition("==")[0] for pin in PLUGINS[extra]]
    found = {name: plan.get(name, {}).get("version", "unchanged") for name in ["jaxlib", *names]}
    print("  would install", ", ".join(f"{name} {version}" for name, version in found.items()))
    wanted = found["jaxlib"]
    if extra == "tpu":  # libtpu has version numbers of its own
        wanted = re.findall(r"libtpu==([\d.]+\d)", " ".join(plan["jax"]["requires_dist"]))[0]
    if not all(f"{found[name]}.".startswith(f"{wanted}.") for name in names):
        raise SystemExit(f"The {extra} plugin must be at {wanted}.")


def main() -> None:
    """Runs the checks, and stops at the first that fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to build the environment")
    parser.add_argument("--python", default="3.13", help="the version or path of the interpreter")
    parser.add_argument(
        "--plugins",
        nargs="+",
        choices=PLUGINS,
        default=[],
        help="also resolve beside these accelerator plugins; pip may download gigabytes",
    )
    args = parser.parse_args()
    folder = args.folder.resolve()
    for path in NOTEBOOKS:
        print(path.name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            check_notebook(build(folder, args.python), path, Path(scratch))
    for extra in args.plugins:
        print(extra, flush=True)
        check_plugin(build(folder, args.python), extra, folder / extra)
    print("passed")


if __name__ == "__main__":
    main()
