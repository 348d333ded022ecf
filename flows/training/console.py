"""What a run shows while it works, and the copy of that in its folder."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

log = logging.getLogger("flows")

_REDRAW_SECONDS = 0.25
_LONGEST_SILENCE = 30.0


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


class Display(contextlib.ExitStack):
    """Bits/dim, speed and time left: as a bar on a terminal, as plain lines elsewhere."""

    def __init__(
        self,
        recorder: Transcript,
        total_bs: int,
        last_step: int | None,
        deadline: float | None,
        visible: bool,
    ) -> None:
        super().__init__()
        self._recorder, self._total_bs, self._last_step, self._deadline = (
            recorder,
            total_bs,
            last_step,
            deadline,
        )
        self._bar = None
        if visible and sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = self.enter_context(tqdm(total=1.0, bar_format=layout, dynamic_ncols=True))
            if any(isinstance(handler, logging.StreamHandler) for handler in log.handlers):
                self.enter_context(logging_redirect_tqdm([log]))
        self._shown_at = time.monotonic()
        self._first = True
        self._steps = 0
        self._values: list[float] = []

    def update(self, step: int, seconds: float, bpd: float | None, logged: bool) -> None:
        """Count one step; `bpd` is None if it was skipped. A step that was `logged` always gets a line."""
        self._steps += 1
        self._values += [] if bpd is None else [bpd]
        elapsed = time.monotonic() - self._shown_at
        first, self._first = self._first, False  # it compiles, so its speed says nothing
        if not (logged or first) and elapsed < (_LONGEST_SILENCE if self._bar is None else _REDRAW_SECONDS):
            return
        pace, done, left = elapsed / self._steps, 0.0, math.inf
        if self._last_step:
            done, left = step / self._last_step, (self._last_step - step) * pace
        if self._deadline:
            done, left = max(done, seconds / self._deadline), min(left, self._deadline - seconds)
        loss = f"{sum(self._values) / len(self._values):.4f} bits/dim" if self._values else "not finite"
        speed = f"{self._total_bs / pace:.1f} images/s, {tqdm.format_interval(max(left, 0))} left"
        line = f"step {step}: {loss}, {f'{seconds:.1f} s into the run' if first else speed}"
        if self._bar is None:
            log.info("%s", line)
        else:
            self._bar.n = min(done, 1.0)
            self._bar.set_description_str(line)
            if logged:
                self._recorder.note(line)
        self._shown_at, self._steps, self._values = time.monotonic(), 0, []
