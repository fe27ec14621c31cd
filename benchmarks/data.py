"""The files that the benchmarks read, made once and without TensorFlow.

python -m benchmarks.data FOLDER PHOTOS WORK...
"""

import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import jaxdata as jd
from benchmarks import columnar, disk, files, lossy, media, sequences, tables
from benchmarks.cases import JPEGS

RECORDS = 1_000_000


def _array_record(shards: list[str], path: Path) -> None:
    """The same records in the container that Grain prefers."""
    if find_spec("array_record") is None:
        return
    from array_record.python.array_record_module import ArrayRecordWriter

    from jaxdata._sources.records.containers import open_records

    source = open_records(shards)
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for record in source.read_rows(np.arange(len(source))).tolist():
        writer.write(record)
    writer.close()


def fashion(folder: Path, _: Path) -> None:
    """Fashion-MNIST decoded, for the peers that start from memory; and ten copies of it."""
    train = jd.load("fashion_mnist", download=False)
    np.savez(folder / "train.npz", allow_pickle=False, **train.to_arrays())
    shards = [file_version.path for file_version in train._view.source.file_versions]
    _array_record(shards, folder / "train.array_record")
    (folder / "tfds_dir").write_text(str(Path(shards[0]).parent))
    (folder / "tenfold").mkdir()
    for copy, (i, shard) in itertools.product(range(10), enumerate(shards)):
        shutil.copy(shard, folder / "tenfold" / f"{copy}-{i}.tfrecord")


def jpeg(folder: Path, photos: Path) -> None:
    """500x375 JPEGs cut from photographs, about as large as ImageNet's."""
    _jpeg_records(folder, photos, {"train": 1, "tenfold": 10})
    _array_record(sorted(map(str, folder.glob("train-*"))), folder / "jpeg.array_record")


def _jpeg_records(folder: Path, photos: Path, copies: dict[str, int]) -> None:
    import cv2

    paths = [p for p in sorted(photos.rglob("[!.]*")) if p.suffix.lower() in (".jpg", ".jpeg")]
    pictures = [cv2.imread(str(path)) for path in paths]
    if not pictures:
        sys.exit(f"No JPEG photographs in {photos}. Install mate-backgrounds, or pass --photos.")
    for path, picture in zip(paths, pictures, strict=True):
        if picture is None:
            sys.exit(f"{path} is not a readable picture. Remove it.")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for i in range(JPEGS):
            picture = pictures[i % len(pictures)]
            height = int(min(picture.shape[0], picture.shape[1] * 0.75) * rng.uniform(0.6, 1))
            width = height * 4 // 3
            top, left = (
                rng.integers(n + 1) for n in np.subtract(picture.shape[:2], (height, width))
            )
            cut = cv2.resize(picture[top : top + height, left : left + width], (500, 375))
            Path(scratch, str(i % 10)).mkdir(exist_ok=True)
            cv2.imwrite(f"{scratch}/{i % 10}/{i}.jpg", cut, [cv2.IMWRITE_JPEG_QUALITY, 98])
        images = jd.from_images(scratch, cache=False).select("image", "label")
        for name, n in copies.items():
            jd.write_tfrecords(images[np.arange(n * JPEGS) % JPEGS], folder / name, shards=4 * n)


def records(folder: Path, _: Path) -> None:
    """Small Examples: an id, a label and eight floats. Foreign files, with no counts in them."""
    from jaxdata._sources.records.containers import open_records
    from jaxdata._sources.records.tfrecord import frame

    rng = np.random.default_rng(0)
    rows = np.arange(RECORDS + 1)
    table = {"id": rows, "label": rows % 10, "x": rng.random((len(rows), 8), np.float32)}
    with tempfile.TemporaryDirectory() as scratch:
        # Our writer describes a shard in its first record, which is left out here.
        written = open_records(
            jd.write_tfrecords(jd.from_arrays(table), f"{scratch}/all", shards=1)
        )
        for shard, part in enumerate(np.split(rows[1:], 10)):
            data = b"".join(map(frame, written.read_rows(part).tolist()))
            (folder / f"small-{shard:05}-of-00010").write_bytes(data)
    shutil.copy(folder / "small-00000-of-00010", folder / "tenth")


def device(folder: Path, _: Path) -> None:
    """JPEG records cut from the two photographs that scikit-learn ships, and random documents."""
    from sklearn.datasets import images

    _jpeg_records(folder, Path(images.__file__).parent, {"train": 1})
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(6, 1, 8000).astype(int) + 2
    tokens = np.split(rng.integers(0, 50257, lengths.sum(), np.int32), lengths.cumsum()[:-1])
    jd.write_tfrecords(jd.from_arrays({"tokens": tokens}), folder / "text", shards=1)


MAKERS: dict[str, Callable[[Path, Path], None]] = {
    "fashion": fashion,
    "jpeg": jpeg,
    "large": lossy.make_large,
    "tiny": lossy.make_tiny,
    "parquet": columnar.write_fashion,
    "records": records,
    "disk": disk.make,
    "device": device,
    "tar": files.make_tar,
    "jsonl": files.make_jsonl,
    "csv": tables.make,
    "sounds": media.make_sounds,
    "videos": media.make_videos,
    "text": sequences.make_text,
    "episodes": sequences.make_episodes,
}


def make(data: Path, photos: Path, name: str) -> None:
    """Make one work's files, unless they were made before from the same photographs."""
    target, origin = data / name, str(photos.resolve()) if name in ("jpeg", "tar", "large") else ""
    if name in ("fashion", "parquet"):
        try:
            jd.load("fashion_mnist", download=False)
        except FileNotFoundError:
            sys.exit("Fashion-MNIST is not prepared. See 'Running it' in docs/benchmarks.md.")
    done = target / "done"
    if not done.exists() or done.read_text() != origin:
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        MAKERS[name](target, photos)
        done.write_text(origin)


if __name__ == "__main__":
    for work in sys.argv[3:]:
        make(Path(sys.argv[1]), Path(sys.argv[2]), work)
