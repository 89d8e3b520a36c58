"""Parses the command line, runs one command, and prints its result."""

import argparse
import contextlib
import gc
import importlib
import io
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from headrace import _native
from headrace._base._errors import Error, UsageError
from headrace.cli._command_result import CommandResult, Status, message_of, status_of
from headrace.cli._terminal import escaped

_COMMANDS = ("ls", "show", "diff", "verify", "export", "doctor")
_EXIT_CODES = """exit codes:
  0  success
  1  damage was found
  2  a bad command line, or an output that exists
  3  no such folder, checkpoint or entry
  4  anything else, such as no permission or a full disk"""
_SIGNALLED = 128


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


class _PrintVersion(argparse.Action):
    def __call__(self, *_: object, **__: object) -> NoReturn:
        from importlib import metadata  # It is slow to import.

        print("headrace", metadata.version("headrace"))
        sys.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `headrace` command, and returns its exit code."""
    words = sys.argv[1:] if argv is None else list(argv)
    if argv is None:  # The process is ours, and no collection need visit the imported modules.
        gc.freeze()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack a name's letters
    try:
        with _unwinding_on_signals():
            status = _run(words)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except OSError as error:
        # Without this, the interpreter would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _SIGNALLED + signal.SIGPIPE
        _print_error(f"cannot print: {message_of(error)}")
        return Status.FAILED
    except SystemExit as stop:  # after --help, or a signal
        return int(stop.code or 0)
    return status


def _run(words: list[str]) -> int:
    as_json = "--json" in words  # This is needed even if parsing fails.
    try:
        arguments = _parser(words).parse_args(words)
        with _native.CachedLookups():
            result: CommandResult = arguments.run(arguments)
    except (Error, OSError, MemoryError) as error:
        _print_error(message_of(error))
        if as_json:
            print(json.dumps({"error": message_of(error)}))
        return status_of(error)

    if as_json:
        print(json.dumps(result.report | {"warnings": result.warnings}, check_circular=False))
    else:
        for line in result.lines:
            print(escaped(line.rstrip(" ")))
    sys.stdout.flush()
    for warning in result.warnings:
        _print_error(f"warning: {warning}")
    return result.status


def _parser(words: list[str]) -> argparse.ArgumentParser:
    def with_common_options(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, _EXIT_CODES
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        return parser

    description = "Look at, compare, check and export checkpoints."
    parser = with_common_options(_Parser("headrace", description=description, allow_abbrev=False))
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the release")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    # Some commands take long to import, so the others are left out where they are not mentioned.
    for name in words[:1] if words and words[0] in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"headrace.cli._{name}")
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(with_common_options(command))
    return parser


def _print_error(message: str) -> None:
    print(f"headrace: {escaped(message)}", file=sys.stderr)


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into `SystemExit`, so that temporary folders are deleted.

    A signal that is ignored, as under nohup, stays ignored.
    """
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda caught, _frame: sys.exit(_SIGNALLED + caught))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
