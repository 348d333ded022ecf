"""The gate that every command passes its inputs and outputs through before it works.

An output may replace an earlier output of its own kind, so that a command can be repeated. Any other file
is somebody's data, checkpoint or log, and is replaced only with --overwrite. So is an input.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from flows.errors import FlowsError, file_errors
from flows.files import PathLike


class Output(NamedTuple):
    flag: str
    path: PathLike | None
    """None if the flag was not given."""
    is_earlier: Callable[[Path], bool]
    """Whether the file that is there now is, by its content, an output of this kind. It may raise."""
    size: int = 0
    """The bytes that it will take, if that is many."""


def guard(outputs: Iterable[Output], inputs: Iterable[PathLike | None] = (), overwrite: bool = False) -> None:
    """Refuse `outputs` that cannot be written, or that would replace each other or what they must not."""
    read, written = {_identity(path) for path in inputs if path}, dict[object, str]()
    for flag, name, is_earlier, size in outputs:
        if name is None:
            continue
        path = Path(name)
        if (other := written.setdefault(_identity(path), flag)) != flag:
            raise FlowsError(f"{flag} {path} is also {other}: choose another name")
        if os.path.exists(path) and (not path.is_file() or path.absolute().parent == Path("/dev")):
            raise FlowsError(f"{flag} {path} is a folder or a device: name a file")
        _require_room(flag, path, size)
        if overwrite:
            continue
        way_out = "choose another name, or pass --overwrite"
        if _identity(path) in read:
            raise FlowsError(f"{flag} {path} is also an input of this command: {way_out}")
        if path.is_file() and path.stat().st_size and not _holds(is_earlier, path):
            raise FlowsError(f"{flag} {path} exists, and is not an earlier output of this kind: {way_out}")


def guard_folder(flag: str, path: Path, size: int = 0) -> None:
    """Refuse a `path` that cannot become a new folder. A folder with files in it is never replaced."""
    _require_room(flag, path, size)
    if os.path.exists(path) and (not path.is_dir() or any(path.iterdir())):
        raise FlowsError(f"{flag} {path} exists and is not an empty folder: remove it or choose another name")


def _identity(path: PathLike) -> object:
    """Equal for all the names of one file: links, and other spellings where case does not count."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_dev, found.st_ino
    return os.path.realpath(path)


def _holds(test: Callable[[Path], bool], path: Path) -> bool:
    try:
        return test(path)
    except (FlowsError, OSError, ValueError, LookupError):
        return False


def _require_room(flag: str, path: Path, size: int) -> None:
    folder = next(parent for parent in (*path.absolute().parents, Path("/")) if os.path.exists(parent))
    with file_errors("write", f"{flag} {path}", "choose another folder"):
        tempfile.TemporaryFile(dir=folder).close()
    if size > (free := shutil.disk_usage(folder).free):
        raise FlowsError(f"{path} needs {size / 1e9:,.1f} GB and its disk has {free / 1e9:,.1f} GB free")
