"""One writer per run folder. The lock is the kernel's, so it dies with its process; readers ignore it."""

import contextlib
import fcntl
import logging
import os
import socket
import time
from pathlib import Path
from typing import Self

from flows.errors import FlowsError
from flows.files import PathLike

log = logging.getLogger("flows")

LOCK_FILE = ".lock"
_ATTEMPTS = 10  # `is_locked` holds the lock for an instant


class FolderLock:
    """Holds `folder`, which it creates if need be, against other jobs. For the chief alone."""

    def __init__(self, folder: PathLike) -> None:
        self._path = Path(folder) / LOCK_FILE

    def __enter__(self) -> Self:
        folder = self._path.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for _ in range(_ATTEMPTS):
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                if self._acquire():
                    with contextlib.suppress(OSError):  # the note is a courtesy; the disk may be full
                        os.ftruncate(self._descriptor, 0)
                        os.write(
                            self._descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode()
                        )
                    return self
                holder = os.read(self._descriptor, 200).decode(errors="replace")
                os.close(self._descriptor)
                time.sleep(0.05)
        except OSError as error:
            raise FlowsError(f"cannot write to {folder}: {error.strerror or error}") from error
        raise FlowsError(
            f"{folder} is in use by another job ({holder or 'just starting'}): "
            "wait for it, stop it, or choose another --logdir"
        )

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        os.close(self._descriptor)

    def _acquire(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since it was opened.
            return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except (BlockingIOError, FileNotFoundError):
            return False
        except OSError as error:  # such as Lustre mounted without `flock`
            log.warning("cannot lock %s (%s): start no second job on it", self._path.parent, error.strerror)
            return True


def is_locked(folder: PathLike) -> bool:
    """Whether a living job is writing to `folder`."""
    try:
        with open(Path(folder) / LOCK_FILE, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
