"""The copy of a run's messages in its folder."""

import contextlib
import logging
import logging.handlers
from collections.abc import Iterator
from pathlib import Path

from flows.errors import file_errors

log = logging.getLogger("flows")


class Transcript(logging.handlers.MemoryHandler):
    """Appends messages to the file given to `attach`. Earlier ones wait: the folder may not be ours."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def attach(self, path: Path | None) -> None:
        if self.target:
            with contextlib.suppress(OSError):
                self.target.close()
        self.setTarget(_LogFile(path) if path else None)

    def note(self, message: str, level: int = logging.INFO) -> None:
        """Record what reaches the screen some other way."""
        self.handle(logging.LogRecord(log.name, level, "", 0, message, None, None))


class _LogFile(logging.FileHandler):
    def __init__(self, path: Path) -> None:
        with file_errors("write", path):
            super().__init__(path, encoding="utf-8", errors="replace")
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the next checkpoint, not by a traceback for every message."""


@contextlib.contextmanager
def transcript() -> Iterator[Transcript]:
    """Record the package's messages; also show them, if the program has not set up logging."""
    recorder, level = Transcript(), log.level
    handlers: list[logging.Handler] = [recorder] if log.hasHandlers() else [recorder, logging.StreamHandler()]
    log.setLevel(level or logging.INFO)
    for handler in handlers:
        log.addHandler(handler)
    try:
        yield recorder
    finally:
        log.setLevel(level)
        for handler in handlers:
            log.removeHandler(handler)
