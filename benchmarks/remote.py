"""Streams from a real S3 server on loopback: equal batches, bytes fetched, faults survived.

    micromamba create -y -p ./weed -c conda-forge seaweedfs
    python benchmarks/remote.py --weed ./weed/bin/weed

Each case runs in a fresh process and reads one epoch of made-up records, with no column cache.

Results for one epoch of `Blocks()` over 16 shards in SeaweedFS 4.18, behind a proxy that counts
bytes and can fail 10% of requests (503, no answer or half an answer). Every run gave the local
batches. The figures include the next epoch's first window, which is fetched ahead. The larger
records are `--rows 32768 --floats 1024`.

                             0.6 KB records, 37 MB             4 KB records, 136 MB
    run                      fetched/size  requests (failed)   fetched/size  requests (failed)
    first                    1.00           96                 1.00            128
    index kept               1.04          217                 1.01          2,002
    first, with faults       1.10          103 (8)             1.00            140 (15)
    index kept, with faults  1.10          246 (30)            1.03          2,235 (237)
"""

import argparse
import concurrent.futures
import contextlib
import hashlib
import itertools
import json
import multiprocessing
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from fault_proxy import FaultProxy, s3_environment

import jaxdata as jd

BATCH = 256


def free_ports(count: int) -> list[int]:
    """Loopback ports that nothing uses."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


@contextlib.contextmanager
def seaweedfs(weed: str, folder: Path) -> Iterator[int]:
    """Run SeaweedFS on loopback, checking signatures, and give its S3 port."""
    keys = s3_environment(0)
    pair = {"accessKey": keys["AWS_ACCESS_KEY_ID"], "secretKey": keys["AWS_SECRET_ACCESS_KEY"]}
    user = {"name": "bench", "credentials": [pair], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-s3.config=s3.json"]
    command += ["-volume.max=32", "-master.volumeSizeLimitMB=1024"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
                break
            if server.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"SeaweedFS did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.2)
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()
        for port in ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


def epoch(pattern: str, cache: Path) -> str:
    """A digest of one epoch's batches."""
    os.environ["JAXDATA_CACHE_DIR"] = str(cache)
    dataset, state = jd.from_tfrecords(pattern, cache=False), hashlib.sha256()
    with dataset.stream(BATCH, shuffle=jd.Blocks()) as stream:
        for batch in itertools.islice(stream, len(dataset) // BATCH):
            for name in sorted(batch):
                state.update(batch[name].tobytes())
    return state.hexdigest()


def fresh_epoch(pattern: str, cache: Path) -> str:
    """`epoch`, in a process that has downloaded nothing."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(epoch, pattern, cache).result()


def faults(share: float) -> Iterator[str | None]:
    """A fault for this share of requests."""
    rng = random.Random(0)
    while True:
        yield rng.choice(["503", "drop", "cut"]) if rng.random() < share else None


def compare(proxy: FaultProxy, folder: Path, rows: int, floats: int) -> bool:
    """Print the table, and return whether every case gave the local batches."""
    import s3fs

    s3fs.S3FileSystem().mkdir("bench")
    x = np.random.default_rng(0).random((rows, floats), np.float32)
    data = jd.from_arrays({"x": x, "row": np.arange(rows)})
    size = sum(map(os.path.getsize, jd.write_tfrecords(data, folder / "local/d", shards=16)))
    proxy.reset(faults(0.1))
    jd.write_tfrecords(data, "s3://bench/d", shards=16)
    print(f"{rows:,} rows, {size / 1e6:.0f} MB, uploaded through {proxy.injected} faults\n")
    expected, right = fresh_epoch(f"{folder}/local/d*", folder / "local-cache"), True
    print("| case | batches equal local | bytes fetched / size | requests | faults |")
    print("|---|---|---|---|---|")
    for share, run in itertools.product((0, 0.1), ("first run", "index kept")):
        proxy.reset(faults(share))
        equal = fresh_epoch("s3://bench/d*", folder / f"cache-{share}") == expected
        case = run + (f", {share:.0%} of requests fail" if share else "")
        counts = f"{proxy.fetched / size:.2f} | {proxy.requests:,} | {proxy.injected}"
        print(f"| {case} | {'yes' if equal else 'NO'} | {counts} |", flush=True)
        right &= equal
    proxy.reset()
    os.environ["AWS_SECRET_ACCESS_KEY"] = "not-the-dummy-secret"
    try:
        fresh_epoch("s3://bench/d*", folder / "refused")
    except PermissionError as error:
        print(f"\nWith a wrong key: {error}")
        return right
    return False


def main() -> None:
    """Start the server and its proxy, and compare."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weed", default="weed", help="SeaweedFS's program")
    parser.add_argument("--rows", type=int, default=2**16)
    parser.add_argument("--floats", type=int, default=128, help="values in a record")
    args = parser.parse_args()
    if (weed := shutil.which(args.weed)) is None:
        parser.error(f"There is no program {args.weed!r}; install SeaweedFS and pass --weed.")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    with (
        tempfile.TemporaryDirectory() as folder,
        seaweedfs(os.path.abspath(weed), Path(folder)) as port,
        FaultProxy(port) as proxy,
    ):
        os.environ.update(s3_environment(proxy.port), FSSPEC_CONFIG_DIR=f"{folder}/none")
        raise SystemExit(0 if compare(proxy, Path(folder), args.rows, args.floats) else 1)


if __name__ == "__main__":
    main()
