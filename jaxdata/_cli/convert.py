"""Write a source as TFRecord shards.

examples:
  jaxdata convert photos/ out/photos --image-size 224
  jaxdata convert table.csv out/table --label species --compression gzip
"""

import argparse

import jaxdata as jd
from jaxdata._cli import source
from jaxdata._cli.common import Report, at_least, counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("source", metavar="SOURCE", help=source.HELP)
    add("prefix", metavar="PREFIX", help="the start of each shard's path; may be gs:// or s3://")
    add("--shards", type=at_least(1), metavar="N", help="files to write (default: by size)")
    add("--compression", choices=("gzip", "zlib"), help="compress the files (default: none)")
    source.add_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    """Read the source and write it out."""
    dataset = source.open_source(args, source.kind_of(args), cache=False)
    paths = jd.write_tfrecords(
        dataset, args.prefix, shards=args.shards, compression=args.compression
    )
    paths = [str(path) for path in paths]
    listed = paths if len(paths) <= 4 else [paths[0], "...", paths[-1]]
    title = f"Wrote {counted(len(dataset), 'row')} to {counted(len(paths), 'file')}:"
    return Report({"rows": len(dataset), "paths": paths}, "\n  ".join([title, *listed]))
