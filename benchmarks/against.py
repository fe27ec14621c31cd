"""Time this checkout beside an earlier commit, on the rows that both can run.

Run it from the repository's root, after `benchmarks.run` has made the data.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks import run
from benchmarks.cases import WORKS


def main() -> None:
    """Print each row's median rate and start-up time, now and then."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", choices=list(WORKS), default=list(WORKS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    args = parser.parse_args()
    data = args.out.absolute() / "data"
    print("| work | pipeline | examples/s, now over then | start-up, then over now |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as then:
        archive = subprocess.check_output(["git", "archive", args.commit, "jaxdata"])
        subprocess.run(["tar", "-x", "-C", then], input=archive, check=True)
        shutil.copytree("benchmarks", Path(then, "benchmarks"))
        for work in args.only:
            for index, case in enumerate(WORKS[work].cases):
                if not case.name.startswith("jaxdata") and work != "control":
                    continue
                runs: dict[str, list] = {then: [], ".": []}
                for repeat in range(args.repeats + 1):  # the first builds the caches
                    for checkout in list(runs)[:: -1 if repeat % 2 else 1]:
                        runs[checkout].append(run.measure(work, index, data, checkout))
                    if failed := [r for side in runs for r in runs[side] if isinstance(r, str)]:
                        print(f"| {WORKS[work].title} | {case.name} | {failed[0]} | |", flush=True)
                        break
                else:
                    rate, first = (
                        [statistics.median(r.get(key, 1) for r in runs[side][1:]) for side in runs]
                        for key in ("rate", "first")
                    )
                    start = f"{first[0] / first[1]:.2f}" if "first" in runs[then][0] else ""
                    ratios = f"{rate[1] / rate[0]:.2f} | {start}"
                    print(f"| {WORKS[work].title} | {case.name} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
