"""The `jaxdata` command: parses, runs one command, and turns any failure into one line."""

import argparse
import contextlib
import io
import json
import os
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jaxdata
from jaxdata._cli import bench, cache, convert, inspect, predict, train
from jaxdata._cli.common import say
from jaxdata._cli.flags import Flags, declare
from jaxdata._cli.messages import one_line

_COMMANDS = {
    "train": train,
    "predict": predict,
    "inspect": inspect,
    "convert": convert,
    "bench": bench,
    "cache": cache,
}
_COMMON_FLAGS: Flags = {
    "json": (bool, "print the result as JSON"),
    "traceback": (bool, "show where an error arose"),
}
_EXPECTED = (jaxdata.DataError, ValueError, TypeError, OSError, ImportError, FloatingPointError)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxdata: error: {one_line(message)}. See '{self.prog} --help'.\n")


def _parser() -> ArgumentParser:
    parser = _Parser(
        prog="jaxdata", description="Look at, convert, time, train on and predict for a dataset."
    )
    parser.add_argument("--version", action="version", version=f"jaxdata {jaxdata.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=(module.__doc__ or "").partition("\n")[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        declare(command, _COMMON_FLAGS)
    return parser


@contextlib.contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """Send what libraries print to stderr, also from C++, so that stdout holds only the result."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _run(args: Namespace) -> int:
    with warnings.catch_warnings(), _stdout_kept_clean():
        warnings.showwarning = _show_warning
        report = _COMMANDS[args.command].run(args)
    if report is None:
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A report escapes what a code page lacks. Predictions are data, and must lose nothing.
        encoding = "utf-8" if args.command == "predict" else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    text = json.dumps(report.data, indent=2, allow_nan=False) if args.json else report.text
    print(text, flush=True)
    return _fail(report.failure) if report.failure else 0


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    say(f"jaxdata: warning: {one_line(message)}")


def _fail(message: object) -> int:
    say(f"jaxdata: error: {one_line(message)}")
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    args = None
    try:
        args = _parser().parse_args(argv)
        return _run(args)
    except KeyboardInterrupt:
        say("jaxdata: interrupted")
        return 130
    except SystemExit as stop:
        if args:  # fit's answer to SIGTERM, and not the parser's to --help
            say("jaxdata: stopped; the same command carries on from the checkpoint")
        return int(stop.code or 0)
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if not args or args.traceback:
            raise
        if isinstance(error, _EXPECTED):
            return _fail(error)
        return _fail(f"{type(error).__name__}: {error} (--traceback shows where)")
