"""Parquet far larger than memory: opening time and heap at two sizes, under a cap on the heap.

python -m benchmarks.large_parquet [--gigabytes 5] [--cap-megabytes 1000]

It needs Linux, and twice the data's size in the temporary folder, which it frees again.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxdata as jd

FILES, TOKENS, GROUP_ROWS = 10, 1024, 25_000


def _write(path: Path, first: int, rows: int, group_rows: int) -> None:
    """Rows of 4 KB that don't compress. A row's first token is its id."""
    ids = np.arange(first, first + rows)
    tokens = np.random.default_rng(first).integers(2**31, size=(rows, TOKENS), dtype=np.int32)
    tokens[:, 0] = ids
    lists = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * TOKENS, tokens.ravel())
    table = pa.table({"id": ids, "tokens": lists})
    pq.write_table(table, path, row_group_size=group_rows, use_dictionary=False)


def _heap() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) // 1000


def _measure(paths: list[Path], order: str, cap: int) -> dict[str, Any]:
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    from_parquet, began = jd.from_parquet, time.perf_counter()
    dataset = from_parquet(paths, cache=False)  # so that the smaller size is not simply cached
    figures = {"open ms": round(1000 * (time.perf_counter() - began), 1)}
    if order == "in order":
        batches: Any = dataset.batches(128)
    else:
        shuffle = jd.Blocks(GROUP_ROWS, 1) if order == "blocks" else True
        batches = itertools.islice(dataset.stream(128, shuffle=shuffle), len(dataset) // 128)
    seen, peak = np.zeros(len(dataset), bool), 0
    for step, batch in enumerate(batches):
        assert [tokens[0] for tokens in batch["tokens"]] == batch["id"].tolist()
        assert not seen[batch["id"]].any()
        seen[batch["id"]] = True
        peak = max(peak, _heap()) if step % 16 == 0 else peak
    seconds = round(time.perf_counter() - began, 1)
    return figures | {"rows": int(seen.sum()), "epoch s": seconds, "peak heap MB": peak}


def _write_bomb(path: Path) -> None:
    table = pa.table({"x": pa.array([bytes(1100 << 20)], pa.large_binary())})
    pq.write_table(table, path, compression="zstd", use_dictionary=False, write_statistics=False)


def _refuse(path: Path, cap: int) -> str:
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    from_parquet, began = jd.from_parquet, time.perf_counter()
    try:
        from_parquet(path)[0]
    except jd.DataError as error:
        return f"refused in {time.perf_counter() - began:.3f} s: {error}"
    raise AssertionError("a value above the limit was read")


def _apart(call: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call, *arguments).result()


def main() -> None:
    """Write the files, read a tenth of them and then all, and try a value above the limit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--cap-megabytes", type=int, default=1000)
    args = parser.parse_args()
    rows, cap = int(args.gigabytes * 1e9 / (4 * TOKENS * FILES)), args.cap_megabytes * 10**6
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAXDATA_CACHE_DIR"] = f"{folder}/cache"
        paths = [Path(folder, f"{i}.parquet") for i in range(FILES)]
        for i, path in enumerate(paths):  # the last is one row group, as pandas would write it
            _write(path, i * rows, rows, rows if path is paths[-1] else GROUP_ROWS)
        for order, chosen in itertools.product(("in order", "blocks", "shuffled"), (1, FILES)):
            size = sum(path.stat().st_size for path in paths[:chosen]) / 1e9
            figures = _apart(_measure, paths[:chosen], order, cap)
            print(f"{size:.1f} GB, {order}: {json.dumps(figures)}", flush=True)
        _apart(_write_bomb, bomb := Path(folder, "bomb.parquet"))
        print(_apart(_refuse, bomb, cap))


if __name__ == "__main__":
    main()
