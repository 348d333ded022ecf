"""One writer per run folder. The lock is the kernel's, so it dies with its process; readers ignore it.

This is `flock` itself, because a reader that may not write has to be able to ask whether it is held.
"""

import contextlib
import fcntl
import logging
import os
import socket
import time
from typing import Self

from flows.errors import FlowsError, file_errors
from flows.files import PathLike
from flows.runs.layout import Run

log = logging.getLogger("flows")

_ATTEMPTS = 10  # `is_locked` holds the lock for an instant


class FolderLock:
    """Holds `folder`, which it creates if need be, against other jobs. For the chief alone."""

    def __init__(self, folder: PathLike) -> None:
        self._path = Run(folder).lock

    def __enter__(self) -> Self:
        folder = self._path.parent
        with file_errors("write to", folder):
            folder.mkdir(parents=True, exist_ok=True)
            for _ in range(_ATTEMPTS):
                self._file = file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                if self._acquire():
                    with contextlib.suppress(OSError):  # the note is a courtesy; the disk may be full
                        os.ftruncate(file, 0)
                        os.write(file, f"process {os.getpid()} on {socket.gethostname()}".encode())
                    return self
                holder = os.read(file, 200).decode(errors="replace")
                os.close(file)
                time.sleep(0.05)
        raise FlowsError(
            f"{folder} is in use by another job ({holder or 'just starting'}): "
            "wait for it, stop it, or choose another --logdir"
        )

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        os.close(self._file)

    def _acquire(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since it was opened.
            return os.path.samestat(os.fstat(self._file), self._path.stat())
        except (BlockingIOError, FileNotFoundError):
            return False
        except OSError as error:  # such as Lustre mounted without `flock`
            log.warning("cannot lock %s (%s): start no second job on it", self._path.parent, error.strerror)
            return True


def is_locked(folder: PathLike) -> bool:
    """Whether a living job is writing to `folder`."""
    try:
        with Run(folder).lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
