"""List or delete what jaxdata has cached.

The cache is in $JAXDATA_CACHE_DIR, or else the user's cache folder. 'clear' deletes only
entries that jaxdata wrote there: never other files, TFDS datasets or checkpoints. Past
$JAXDATA_CACHE_MAX_GB (default 100), the entries that were used least recently are evicted.

The programs that train and predict compiled are one entry, so that a second run starts sooner.
They are not kept there when $JAX_COMPILATION_CACHE_DIR names a folder, or several hosts train.
"""

from argparse import ArgumentParser, Namespace

from jaxdata._cli.common import Report, in_bytes
from jaxdata._cli.messages import one_line
from jaxdata._core.cache import shared

# These entries don't record which file they came from.
_UNTITLED = {
    "inflated": "unpacked copy of a file",
    "compiled": "programs of train and predict",
    "notes": "checksums of files and functions",
}


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("action", choices=("list", "clear"))


def run(args: Namespace) -> Report:
    """List the entries, or delete them."""
    root, limit, entries = shared.cache_root(), shared.max_bytes(), shared.entries()
    total = sum(entry["bytes"] for entry in entries)
    summary = f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}, {in_bytes(total)}"
    lines = [
        f"{in_bytes(entry['bytes']):>10}  {entry['kind']:8}  "
        + one_line(entry["title"] or _UNTITLED.get(entry["kind"], ""))
        for entry in sorted(entries, key=lambda entry: -entry["bytes"])
    ]
    data = {"folder": str(root), "bytes": total, "max_bytes": limit, "entries": entries}
    if args.action == "clear":
        shared.clear()
        return Report(data, f"Deleted {summary}, from {root}")
    return Report(data, "\n".join([*lines, f"{summary}, in {root} (limit {in_bytes(limit)})"]))
