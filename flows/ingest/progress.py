"""A progress bar on a terminal, and a plain line now and then elsewhere."""

import logging
import time

from tqdm import tqdm

log = logging.getLogger("flows")

_SECONDS_PER_LINE = 10


class Progress:
    def __init__(self, doing: str, total: int | None):
        self._bar = tqdm(desc=doing, total=total, unit=" images", unit_scale=True, leave=False, disable=None)
        self._doing, self._done, self._shown = doing, 0, time.monotonic()

    def add(self, images: int) -> None:
        self._bar.update(images)
        self._done += images
        if self._bar.disable and time.monotonic() - self._shown > _SECONDS_PER_LINE:
            log.info("%s: %s images", self._doing, f"{self._done:,}")
            self._shown = time.monotonic()

    def close(self) -> None:
        self._bar.close()
