"""The files in and below a folder, one at a time, however many it holds."""

import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from flows.data.limits import Budget
from flows.errors import FlowsError
from flows.ingest.sources import names
from flows.ingest.sources.entry import Entry


def entries(path: Path, name: str, above: tuple[tuple[int, int], ...] = ()) -> Iterator[Entry]:
    """`path` itself, or all below it. Links are followed, unless to one of the folders `above`."""
    entry = Entry(str(path), name, 0, Budget(path, 0), path=path, given=not above)
    try:
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            entry.size, entry.budget = status.st_size, Budget(path, status.st_size)
            with open(path, "rb") as file:
                yield entry.start(file)
            return
    except OSError as error:
        entry.problem = f"cannot be read ({error.strerror})"
        yield entry
        return
    folder = (status.st_dev, status.st_ino)
    if not stat.S_ISDIR(status.st_mode) or folder in above or (above and names.is_hidden(path.name)):
        entry.problem = "is not a regular file"
        yield entry
        return
    for child in _listing(path):
        yield from entries(path / child, f"{name}/{child}", (*above, folder))


def _listing(folder: Path) -> Iterator[str]:
    """Sorted a batch at a time, so that messages repeat from run to run. The rows are ordered later."""
    try:
        with os.scandir(folder) as listing:
            while batch := [child.name for child in itertools.islice(listing, 4096)]:
                yield from sorted(batch)
    except OSError as error:
        raise FlowsError(f"cannot read {folder}: {error.strerror}") from error
