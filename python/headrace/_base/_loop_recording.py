"""What checkpointers tell the code that records training loops, which is in a higher layer."""

import contextlib
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass
class _Recording:
    has_checkpointer: bool = False  # Whether this process has made one.
    stops: int = 0  # How often `stopping` has returned True.
    pauses: int = 0

    @property
    def is_on(self) -> bool:
        return self.has_checkpointer and not self.pauses

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Covers a loop that saves its position by other means."""
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1


recording = _Recording()
