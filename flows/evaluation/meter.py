"""How far a long job has come: a bar on a terminal, a plain line now and then in a log file."""

import logging
import sys
import time
from typing import Self

from tqdm import tqdm

log = logging.getLogger("flows")

LINE_SECONDS = 30.0


class Meter:
    def __init__(self, done: int, total: int, unit: str, shown: bool = True) -> None:
        self._done, self._initial, self._total, self._unit = done, done, total, unit
        self._began = self._last_line = time.monotonic()
        self._lines = shown and not sys.stderr.isatty()
        self._bar = tqdm(
            initial=done, total=total, unit=f" {unit}", leave=False, disable=self._lines or not shown
        )

    def advance(self, amount: int) -> None:
        self._done += amount
        self._bar.update(amount)
        now = time.monotonic()
        if self._lines and now - self._last_line >= LINE_SECONDS:
            self._last_line = now
            rate = (self._done - self._initial) / (now - self._began)
            left = tqdm.format_interval((self._total - self._done) / rate)
            log.info(f"{self._done:,} of {self._total:,} {self._unit}, {rate:,.1f} a second, {left} left")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()
