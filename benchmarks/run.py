"""Time jaxdata beside its peers, each in a fresh process, and write JSON, tables and a chart.

Run it from the repository's root on an idle machine. Most works need Fashion-MNIST prepared.
"""

import argparse
import compileall
import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.cases import DEVICE, JPEGS, WORKS, stand_in

_PACKAGES = "jaxdata jax flax numpy tensorflow tensorflow-cpu tensorflow-datasets grain torch"
_PACKAGES += " pyarrow datasets"
_DEVICE = "import jax; print(jax.device_count(), 'x', jax.devices()[0].device_kind)"


def _python(
    arguments: list[Any], cache: Path | str, checkout: str = "."
) -> subprocess.CompletedProcess[str]:
    quiet = {
        "NO_GCE_CHECK": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }
    environment = os.environ | quiet | {"JAXDATA_CACHE_DIR": str(cache)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=checkout, capture_output=True, text=True)


def measure(work: str, index: int, data: Path, checkout: str = ".") -> dict[str, float] | str:
    """One case's figures, from a fresh process in a checkout; or why there are none."""
    with tempfile.TemporaryDirectory(dir=data) as empty:
        case = WORKS[work].cases[index]
        arguments = [work, case.call, json.dumps(case.options), data, time.time()]
        cache = empty if case.cold else data / "cache"
        done = _python(["-m", "benchmarks.worker", *arguments], cache, checkout)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        return f"failed with status {done.returncode}"
    return json.loads(done.stdout.splitlines()[-1])


def _run(work: str, data: Path, repeats: int) -> dict[str, Any]:
    cases = WORKS[work].cases
    results: dict[str, Any] = {}
    for index, case in enumerate(cases):
        absent = [module for module in case.needs if find_spec(module) is None]
        results[case.name] = f"absent: no {absent[0]}" if absent else []
        if (
            case.call.startswith(("ours", "columnar", "lossy.crop"))
            and WORKS[work].data
            and not case.cold
        ):
            measure(work, index, data)  # builds the cache that the timed runs find
    for repeat in range(repeats):
        for index, case in list(enumerate(cases))[:: -1 if repeat % 2 else 1]:
            if isinstance(results[case.name], list):
                figures = measure(work, index, data)
                print(f"{work}, {case.name}: {figures}", file=sys.stderr)
                results[case.name] = (
                    figures if isinstance(figures, str) else [*results[case.name], figures]
                )
    return results


def _machine(data: Path) -> dict[str, Any]:
    found: dict[str, Any] = {"python": platform.python_version(), "cores": os.cpu_count()}
    with contextlib.suppress(OSError, IndexError):
        found["cpu"] = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].split("\n")[0]
    for package in _PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found | {"device": _python(["-c", _DEVICE], data).stdout.strip()}


def _rate(text: str) -> str:
    if float(text.removesuffix("x")) <= 0:
        raise ValueError(text)
    return text


def main() -> None:
    """Parse the flags, make the data, and run every case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=["device", *WORKS],
        default=list(WORKS),
        help="'device' is what to run on a GPU or TPU; it needs no TensorFlow and no download",
    )
    parser.add_argument("--repeats", type=int, help="default: 3, and 1 for the works of 'device'")
    for name, default in zip(("image", "token"), stand_in.__defaults__, strict=True):
        parser.add_argument(
            f"--{name}-rates",
            nargs="*",
            type=_rate,
            default=default,
            help=f"for stand-in: {name}s a second, or shares of the loader's rate, such as 0.9x",
        )
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="for results and 4 GB of data"
    )
    parser.add_argument(
        "--photos",
        type=Path,
        default=Path("/usr/share/backgrounds"),
        help="a folder of photographs to cut the JPEGs from",
    )
    args = parser.parse_args()
    if args.repeats is not None and args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    args.only = [work for name in args.only for work in (DEVICE if name == "device" else [name])]
    WORKS["stand-in"] = stand_in(args.image_rates, args.token_rates)
    data = args.out.absolute() / "data"
    data.mkdir(parents=True, exist_ok=True)
    # Peers were compiled to bytecode when they were installed; a checkout may not have been.
    for folder in ("jaxdata", "benchmarks"):
        compileall.compile_dir(folder, quiet=1)
    needed = sorted({WORKS[work].data for work in args.only} - {""})
    made = _python(["-m", "benchmarks.data", data, args.photos, *needed], data / "cache")
    if made.returncode:
        sys.exit(made.stderr)
    results = {
        work: _run(work, data, args.repeats or (1 if work in DEVICE else 3)) for work in args.only
    }
    record = {"machine": _machine(data), "results": results}
    if "jpeg" in needed:
        size = sum(path.stat().st_size for path in (data / "jpeg").glob("train-*"))
        record["jpegs"] = {"photos": str(args.photos), "mean_bytes": size // JPEGS}
    (args.out / "results.json").write_text(json.dumps(record, indent=1))
    (args.out / "results.md").write_text(report.tables(results))
    report.chart(results, args.out / "results.png")
    print(report.tables(results))
    if any(str(runs).startswith("failed") for cases in results.values() for runs in cases.values()):
        sys.exit("Some pipelines failed; their errors are above.")


if __name__ == "__main__":
    main()
