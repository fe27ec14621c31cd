"""Prepare Fashion-MNIST with TFDS's own builder from IDX files that are already on disk.

    apt-get install dataset-fashion-mnist
    python benchmarks/prepare_fashion_mnist.py

With a network this is not needed: `jaxdata.load("fashion_mnist")` downloads it.
"""

import argparse
import gzip
import tempfile
from pathlib import Path
from unittest import mock


def prepare(idx_dir: Path, data_dir: str | None, file_format: str) -> str:
    """Run the builder, handing it the local files in place of its downloads."""
    import tensorflow_datasets as tfds

    with tempfile.TemporaryDirectory() as scratch:

        def unpack(_manager: object, urls: dict[str, str]) -> dict[str, Path]:
            for key, url in urls.items():
                packed = idx_dir / url.rsplit("/", 1)[-1]
                Path(scratch, key).write_bytes(gzip.decompress(packed.read_bytes()))
            return {key: Path(scratch, key) for key in urls}

        builder = tfds.builder("fashion_mnist", data_dir=data_dir, file_format=file_format)
        # Debian recompressed the files, so they would fail the download checksums.
        with mock.patch.object(tfds.download.DownloadManager, "download_and_extract", unpack):
            builder.download_and_prepare()
    return str(builder.data_dir)


def main() -> None:
    """Parse the flags and prepare the dataset."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--idx-dir", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--data-dir", help="default: TFDS_DATA_DIR or ~/tensorflow_datasets")
    parser.add_argument("--file-format", choices=["tfrecord", "array_record"], default="tfrecord")
    args = parser.parse_args()
    if not (args.idx_dir / "train-images-idx3-ubyte.gz").exists():
        parser.error(f"no IDX files in {args.idx_dir}; install dataset-fashion-mnist")
    print(prepare(args.idx_dir, args.data_dir, args.file_format))


if __name__ == "__main__":
    main()
