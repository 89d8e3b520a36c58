"""The results, errors and exit codes of commands."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from headrace._base._errors import DamageError, Error, UsageError


class Status(enum.IntEnum):
    OK = 0
    DAMAGED = 1
    USAGE = 2
    NOT_FOUND = 3
    FAILED = 4


class NotFoundError(Error):
    """There is no such folder, checkpoint or entry."""


@dataclass
class CommandResult:
    report: dict[str, Any]  # Printed with --json.
    lines: Iterable[str]  # Printed otherwise.
    status: Status = Status.OK
    warnings: list[str] = field(default_factory=list)


def status_of(error: Exception) -> Status:
    if isinstance(error, DamageError):
        return Status.DAMAGED
    if isinstance(error, NotFoundError):
        return Status.NOT_FOUND
    return Status.USAGE if isinstance(error, UsageError) else Status.FAILED


def worst_of(states: Iterable[str]) -> Status:
    """Returns the exit code for checkpoints in these states."""
    seen = set(states)
    if "damaged" in seen:
        return Status.DAMAGED
    return Status.FAILED if "unreadable" in seen else Status.OK


def state_after(error: Exception) -> str:
    return "damaged" if isinstance(error, DamageError) else "unreadable"


def message_of(error: Exception) -> str:
    if not isinstance(error, OSError) or not error.strerror:
        return str(error) or type(error).__name__
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
