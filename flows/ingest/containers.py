"""The files in a folder, a tar or a zip, one at a time, in memory that does not grow with their number.

The standard library's readers do not serve. `tarfile` takes longer over a header than a 32x32 PNG takes to
decode, on the one thread that reads; ours knows the ustar, GNU and pax dialects. `zipfile.ZipFile` holds the
whole directory, which for ImageNet is more than all else here together, so it only inflates and verifies.
"""

import io
import itertools
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from flows.data.options import Budget
from flows.errors import FlowsError, file_errors
from flows.ingest import names
from flows.ingest.entry import Entry, read_exactly


def on_disk(path: Path, name: str, above: tuple[tuple[int, int], ...] = ()) -> Iterator[Entry]:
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
        yield from on_disk(path / child, f"{name}/{child}", (*above, folder))


def _listing(folder: Path) -> Iterator[str]:
    """Sorted a batch at a time, so that messages repeat from run to run. The rows are ordered later."""
    with file_errors("read", folder), os.scandir(folder) as listing:
        while batch := [child.name for child in itertools.islice(listing, 4096)]:
            yield from sorted(batch)


_BLOCK = 512
_END = bytes(_BLOCK)
_MAX_EXTENSION_BYTES = 16 << 20
_FILE, _LINKS, _FOLDER = (b"0", b"\0", b"7"), (b"1", b"2"), b"5"
_PAX_RECORD = re.compile(rb"([1-9]\d{0,9}) ([^=]+)=")


def is_tar(head: bytes) -> bool:
    """Whether `head` starts with a header, going by its checksum."""
    header = head[:_BLOCK]
    try:  # the sum counts its own field as eight spaces
        return len(header) == _BLOCK and _number(header[148:156]) == sum(header) - sum(header[148:156]) + 256
    except ValueError:
        return False


def in_tar(archive: Entry) -> Iterator[Entry]:
    stream = archive.stream()
    extended: dict[bytes, bytes] = {}  # what earlier headers said of the next member
    while (header := read_exactly(stream, _BLOCK)) != _END:
        if not is_tar(header):
            raise ValueError("a member's header fails its checksum")
        kind, size = header[156:157], _number(header[124:136])
        if kind in b"xXgLK":
            if size > _MAX_EXTENSION_BYTES:
                raise ValueError("a member's header is too long")
            text = read_exactly(stream, size + -size % _BLOCK)[:size]
            if kind == b"L":
                extended[b"path"] = text.rstrip(b"\0")
            elif kind in b"xX" and (b"path=" in text or b"size=" in text):
                extended.update(_pax_records(text))
            continue
        size = 0 if kind == _FOLDER else _natural(int(extended.get(b"size", size)))
        name = (extended.get(b"path") or _tar_name(header)).decode("utf-8", "surrogateescape")
        content = _Window(stream, size)
        if kind != _FOLDER and not name.endswith("/"):
            member = archive.member(name.removeprefix("./"), size)
            if kind in _LINKS:
                member.problem = "is a link (make the archive with tar --dereference --hard-dereference)"
            elif kind not in _FILE or b"GNU.sparse.realsize" in extended:
                member.problem = "is not a plain file (unpack the archive first)"
            else:
                member.start(cast(IO[bytes], content))
            yield member
        while content.left:
            content.read(1 << 20)
        stream.read(-size % _BLOCK)
        extended = {}
    while tail := stream.read(1 << 20):
        if tail.strip(
            b"\0"
        ):  # a zeroed header, or archives joined with cat: either way, images would be lost
            raise ValueError("there is more data after its end mark")


class _Window:
    """The next `size` bytes of a stream."""

    def __init__(self, stream: IO[bytes], size: int):
        self._stream, self.left = stream, size

    def read(self, size: int) -> bytes:
        size = min(size, self.left)
        self.left -= size
        return read_exactly(self._stream, size)


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's base 256, for 8 GiB and more
        return int.from_bytes(field[1:], "big")
    return _natural(int(field.partition(b"\0")[0].strip() or b"0", 8))


def _natural(size: int) -> int:
    if size < 0:
        raise ValueError("a member has a negative size")
    return size


def _tar_name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _pax_records(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each record is "LENGTH key=value\\n", where LENGTH counts all of it."""
    start = 0
    while match := _PAX_RECORD.match(text, start):
        start += int(match[1])
        yield match[2], text[match.end() : start - 1]


ZIP_ERRORS = (zipfile.BadZipFile, zlib.error)

_DIRECTORY_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_IN_ZIP64_FIELD = 0xFFFFFFFF
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


def in_zip(archive: Entry, file: IO[bytes]) -> Iterator[Entry]:
    for info in _directory(file):
        if info.filename.endswith("/"):
            continue
        if info.flag_bits & 1 or info.compress_type not in _METHODS:
            raise FlowsError(f"{archive.label} is encrypted or unusually compressed: unzip it first")
        archive.budget.spend(info.file_size)
        member = archive.member(info.filename, info.file_size)
        try:
            member.start(_open_zipped(file, info))
        except ZIP_ERRORS as error:
            member.problem = f"is damaged ({error})"
        yield member


def _directory(file: IO[bytes]) -> Iterator[zipfile.ZipInfo]:
    position, end = _find_directory(file)
    while position < end:
        file.seek(position)
        fields = _DIRECTORY_ENTRY.unpack(read_exactly(file, _DIRECTORY_ENTRY.size))
        magic, flags, method, crc, packed, size, name_bytes, extra_bytes, comment_bytes, offset = fields
        if magic != b"PK\x01\x02":
            raise ValueError("its directory is damaged")
        info = zipfile.ZipInfo(_zip_name(read_exactly(file, name_bytes)))
        wide = _zip64_values(read_exactly(file, extra_bytes))
        info.file_size, info.compress_size, info.header_offset = (
            next(wide, value) if value == _IN_ZIP64_FIELD else value for value in (size, packed, offset)
        )
        info.flag_bits, info.compress_type, info.CRC = flags, method, crc
        position += _DIRECTORY_ENTRY.size + name_bytes + extra_bytes + comment_bytes
        yield info


def _find_directory(file: IO[bytes]) -> tuple[int, int]:
    """Where the directory starts and ends, from the record that closes the archive."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - (1 << 16) - 42))  # a comment of up to 64 KiB may follow it
    tail = file.read()
    at = tail.rfind(b"PK\x05\x06")
    if at < 0:
        raise EOFError("its directory is missing")
    size, start = struct.unpack_from("<II", tail, at + 12)
    if at >= 20 and tail[at - 20 : at - 16] == b"PK\x06\x07":  # points to the 64-bit form of that record
        file.seek(struct.unpack_from("<Q", tail, at - 12)[0] + 40)
        size, start = struct.unpack("<QQ", read_exactly(file, 16))
    return start, start + size


def _zip64_values(extra: bytes) -> Iterator[int]:
    while len(extra) >= 4:
        tag, size = struct.unpack_from("<HH", extra)
        if tag == 1:
            yield from struct.unpack_from(f"<{size // 8}Q", extra, 4)
        extra = extra[4 + size :]


def _zip_name(name: bytes) -> str:
    try:  # many programs write UTF-8 without setting the flag that says so
        text = name.decode("utf-8")
    except UnicodeDecodeError:
        text = name.decode("cp437")
    return text.replace("\\", "/").removeprefix("./")


def _open_zipped(file: IO[bytes], info: zipfile.ZipInfo) -> IO[bytes]:
    file.seek(info.header_offset)
    magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(read_exactly(file, _LOCAL_HEADER.size))
    if magic != b"PK\x03\x04":
        raise zipfile.BadZipFile("bad header")
    file.seek(name_bytes + extra_bytes, io.SEEK_CUR)
    return cast(IO[bytes], zipfile.ZipExtFile(file, "r", info))
