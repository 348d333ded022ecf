"""The copy of a run's messages in its folder."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger("flows")


class Transcript(logging.Handler):
    """Appends messages to the file given to `attach`. Earlier ones wait: the folder may not be ours."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._waiting: list[str] = []
        self._path: Path | None = None

    def attach(self, path: Path | None) -> None:
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        self._waiting.append(self.format(record) + "\n")
        if self._path:
            with (
                contextlib.suppress(OSError),
                open(self._path, "a", encoding="utf-8", errors="replace") as file,
            ):
                file.writelines(self._waiting)
            self._waiting.clear()

    def note(self, message: str, level: int = logging.INFO) -> None:
        """Record what reaches the screen some other way."""
        self.handle(logging.LogRecord(log.name, level, "", 0, message, None, None))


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
