"""Reading 100 MB of CSV: jaxdata, the Arrow reader that it is built on, and pandas.

Every case imports all three before its clock starts, so that peak memory compares too.
"""

import tempfile
import time
from collections.abc import Callable, Sized
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import jaxdata as jd

BYTES = 100_000_000


def _numbers(rng: np.random.Generator) -> pd.DataFrame:
    floats = {f"x{i}": rng.normal(size=10_000).round(6) for i in range(16)}
    return pd.DataFrame(floats | {f"n{i}": rng.integers(10**6, size=10_000) for i in range(4)})


def _text(rng: np.random.Generator) -> pd.DataFrame:
    words = ["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 9))) for _ in range(2000)]
    words += ["café", "well,", "so,", "yes,", '"no"']

    def sentences(low: int, high: int) -> list[str]:
        picks = (rng.integers(len(words), size=n) for n in rng.integers(low, high, 5000))
        return [" ".join(words[i] for i in pick) for pick in picks]

    topics = rng.choice(["sport", "arts", "science"], 5000)
    return pd.DataFrame({"title": sentences(2, 8), "text": sentences(10, 80), "topic": topics})


def _wide(rng: np.random.Generator) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(50, 5000)).round(6)).add_prefix("x")


def make(folder: Path, _: Path) -> None:
    """Write the three tables with pandas."""
    rng = np.random.default_rng(0)
    for name, rows in {"numbers": _numbers, "text": _text, "wide": _wide}.items():
        with open(folder / f"{name}.csv", "wb") as file:
            while file.tell() < BYTES:
                rows(rng).to_csv(file, index=False, header=not file.tell())


def _timed(read: Callable[[], Sized]) -> dict[str, float]:
    began = time.perf_counter()
    rows = len(read())
    seconds = time.perf_counter() - began
    return {"rate": rows / seconds, "seconds": seconds}


def ours(folder: Path, name: str) -> dict[str, float]:
    """With no arguments, so that the dialect, header and types are all found and checked."""
    with tempfile.TemporaryDirectory() as scratch:  # the first call imports the parser
        Path(scratch, "small.csv").write_text("name,n\nx,1\n")
        jd.from_csv(scratch)
    return _timed(lambda: jd.from_csv(folder / f"{name}.csv"))


def arrow(folder: Path, name: str, block_size: int = 1 << 20) -> dict[str, float]:
    """To an Arrow table, which is still in pieces and not yet NumPy arrays."""
    options = pyarrow.csv.ReadOptions(block_size=block_size)
    return _timed(lambda: pa.csv.read_csv(folder / f"{name}.csv", options))


def pandas(folder: Path, name: str) -> dict[str, float]:
    """With its own C reader."""
    return _timed(lambda: pd.read_csv(folder / f"{name}.csv"))
