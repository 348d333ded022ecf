"""How far a long job has come: a bar on a terminal or in a notebook, a plain line now and then in a log."""

import contextlib
import logging
import sys
import time

from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

log = logging.getLogger("flows")

LINE_SECONDS = 30.0


class Meter(contextlib.ExitStack):
    """Counts `unit`s from `done` to `total`, which may be unknown. With no unit, it shows only its text."""

    def __init__(self, done: float, total: float | None, unit: str | None, shown: bool = True) -> None:
        super().__init__()
        self._done, self._initial, self._total, self._unit, self._shown = done, done, total, unit, shown
        self._began = self._last_line = time.monotonic()
        self.has_bar = shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        layout = None if unit else "{percentage:3.0f}%|{bar}| {desc}"
        self._bar = self.enter_context(
            tqdm(
                initial=done,
                total=total,
                unit=f" {unit}",
                bar_format=layout,
                dynamic_ncols=True,
                leave=False,
                disable=not self.has_bar,
            )
        )
        if self.has_bar and any(type(handler) is logging.StreamHandler for handler in log.handlers):
            self.enter_context(logging_redirect_tqdm([log], tqdm))

    def advance(self, amount: float, text: str | None = None) -> None:
        """Count `amount` more. `text` takes the place of the usual line."""
        self._done += amount
        if text:
            self._bar.set_description_str(text, refresh=False)
        self._bar.update(amount)
        now = time.monotonic()
        if self._shown and not self.has_bar and now - self._last_line >= LINE_SECONDS:
            self._last_line = now
            log.info("%s", text or self._line((self._done - self._initial) / (now - self._began)))

    def _line(self, rate: float) -> str:
        if not (self._total and rate):
            return f"{self._done:,} {self._unit}, {rate:,.1f} a second"
        left = tqdm.format_interval((self._total - self._done) / rate)
        return f"{self._done:,} of {self._total:,} {self._unit}, {rate:,.1f} a second, {left} left"
