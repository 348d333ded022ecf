"""The files in a folder, a tar or a zip, one at a time."""

import contextlib
import itertools
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

from flows.data.options import Budget
from flows.errors import FlowsError, file_errors
from flows.ingest import names
from flows.ingest.entry import FileEntry

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error)


def on_disk(path: Path, name: str, above: tuple[tuple[int, int], ...] = ()) -> Iterator[FileEntry]:
    """`path` itself, or all below it. Links are followed, unless to one of the folders `above`."""
    entry = FileEntry(str(path), name, 0, Budget(path, 0), path=path, is_given=not above)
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
        yield from on_disk(path / child, f"{name}/{child}", (*above, folder))


def _listing(folder: Path) -> Iterator[str]:
    """Sorted a batch at a time, so that messages repeat from run to run. The rows are ordered later."""
    with file_errors("read", folder), os.scandir(folder) as listing:
        while batch := [child.name for child in itertools.islice(listing, 4096)]:
            yield from sorted(batch)


def is_tar(head: bytes) -> bool:
    with contextlib.suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape"))
    return False


class _CheckedHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive, which would lose images."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(error) from error


def in_tar(archive: FileEntry) -> Iterator[FileEntry]:
    tar: Any
    with tarfile.open(fileobj=archive.stream(), mode="r|", tarinfo=_CheckedHeader, encoding="utf-8") as tar:
        while info := tar.next():
            tar.members.clear()  # it would keep every header
            if info.isdir():
                continue
            member = archive.member(info.name, info.size)
            if info.issym() or info.islnk():
                member.problem = "is a link (make the archive with tar --dereference --hard-dereference)"
            elif not info.isfile() or info.issparse():
                member.problem = "is not a plain file (unpack the archive first)"
            else:
                member.start(tar.extractfile(info))
            yield member
        while tail := tar.fileobj.read(1 << 20):
            if any(tail):  # a zeroed header, or archives joined with cat
                raise tarfile.ReadError("there is more data after its end mark")


def in_zip(archive: FileEntry, file: IO[bytes]) -> Iterator[FileEntry]:
    with zipfile.ZipFile(file) as zipped:
        for info in zipped.infolist():
            name = info.filename.replace("\\", "/")
            if name.endswith("/"):
                continue
            if not info.flag_bits & 0x800:  # many programs write UTF-8 without the flag that says so
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode("utf-8")
            archive.budget.spend(info.file_size)
            member = archive.member(name, info.file_size)
            try:
                member.start(zipped.open(info))
            except ZIP_ERRORS as error:
                member.problem = f"is damaged ({error})"
            except RuntimeError as error:
                raise FlowsError(
                    f"{archive.location} is encrypted or unusually compressed: unzip it first"
                ) from error
            yield member
