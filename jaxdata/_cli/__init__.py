"""The `jaxdata` command: parses, runs one command, and turns any failure into one line."""

import argparse
import contextlib
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jaxdata
from jaxdata._cli import bench, cache, convert, inspect, predict, train
from jaxdata._cli.common import one_line
from jaxdata._core.errors import log

_COMMANDS = {
    "train": train,
    "predict": predict,
    "inspect": inspect,
    "convert": convert,
    "bench": bench,
    "cache": cache,
}
_EXPECTED = (jaxdata.DataError, ValueError, TypeError, OSError, ImportError, FloatingPointError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxdata: error: {one_line(message)}. See '{self.prog} --help'.\n")


def _parser() -> argparse.ArgumentParser:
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
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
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


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _show_warning(record.getMessage())


@contextlib.contextmanager
def _logged_as_warnings() -> Iterator[None]:
    """Show what the library logs like any other warning, with flags in its advice."""
    handler, propagate = _WarningHandler(logging.WARNING), log.propagate
    log.addHandler(handler)
    log.propagate = False  # absl gives the root logger a handler, which would repeat each line
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = propagate


def _run(args: argparse.Namespace) -> int:
    with warnings.catch_warnings(), _logged_as_warnings(), _stdout_kept_clean():
        warnings.showwarning = _show_warning
        report = _COMMANDS[args.command].run(args)
    if report is None:
        return 0
    print(json.dumps(report.data, indent=2, allow_nan=False) if args.json else report.text)
    sys.stdout.flush()
    return _fail(report.failure) if report.failure else 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jaxdata: warning: {one_line(message)}", file=sys.stderr)


def _fail(message: object) -> int:
    print(f"jaxdata: error: {one_line(message)}", file=sys.stderr)
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        return _run(args)
    except KeyboardInterrupt:
        print("jaxdata: interrupted", file=sys.stderr)
        return 130
    except SystemExit as stop:  # fit's answer to SIGTERM
        print("jaxdata: stopped; the same command carries on from the checkpoint", file=sys.stderr)
        return int(stop.code or 0)
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if args.traceback:
            raise
        if isinstance(error, _EXPECTED):
            return _fail(error)
        return _fail(f"{type(error).__name__}: {error} (--traceback shows where)")
