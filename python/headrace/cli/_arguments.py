"""Arguments that several commands take."""

import argparse
from pathlib import Path

from humanfriendly import InvalidSize, parse_size

from headrace._base._errors import UsageError
from headrace._base._paths import as_path


def path(text: str) -> Path:
    if not text:  # most likely a variable that is not set
        raise argparse.ArgumentTypeError("the path is empty")
    try:
        return as_path("the path", text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def size(text: str) -> int:
    try:
        count = parse_size(text)
    except InvalidSize:
        count = 0
    if not 0 < count < 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB, 1.5GB or 2GiB")
    return count


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def add_size(parser: argparse.ArgumentParser, option: str, default: str, meaning: str) -> None:
    text = f"{meaning} (default: {default})"
    parser.add_argument(option, type=size, default=default, metavar="SIZE", help=text)


def add_rank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rank", type=count, help="whose values, where ranks differed")


def add_checkpoint(parser: argparse.ArgumentParser, default_step: str) -> None:
    parser.add_argument("path", type=path, help="a run's folder or URL, or one checkpoint")
    parser.add_argument("--step", type=count, help=f"which step of a run (default: {default_step})")
