"""Write a source as TFRecord shards.

examples:
  jaxdata convert photos/ out/photos --image-size 224
  jaxdata convert table.csv out/table --label species --compression gzip
"""

from argparse import ArgumentParser, Namespace

import jaxdata as jd
from jaxdata._cli.common import Report, counted
from jaxdata._cli.flags import (
    count,
    declare,
    path_or_url,
)
from jaxdata._cli.source import Loader, add_source


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_source(parser)
    parser.add_argument(
        "prefix", type=path_or_url, metavar="PREFIX", help="the start of each shard's path or URL"
    )
    declare(
        parser,
        {
            "shards": (count, "files to write (default: by size)"),
            "compression": (("gzip", "zlib"), "compress the files (default: none)"),
        },
    )


def run(args: Namespace) -> Report:
    """Read the source and write it out."""
    dataset = Loader(args).open(cache=False)
    paths = jd.write_tfrecords(
        dataset, args.prefix, shards=args.shards, compression=args.compression
    )
    wrote = f"Wrote {counted(len(dataset), 'row')} to {counted(len(paths), 'file')}"
    return Report({"rows": len(dataset), "paths": paths}, f"{wrote}: {args.prefix}-*")
