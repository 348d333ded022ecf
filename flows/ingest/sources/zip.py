"""A zip archive's members, one at a time.

`zipfile.ZipFile` holds the whole directory in memory, which for ImageNet is more than everything else here
together. So the directory is read here, entry by entry, and `zipfile` only inflates and verifies.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

from flows.errors import FlowsError
from flows.ingest.sources.entry import Entry, read_exactly

MEMBER_ERRORS = (zipfile.BadZipFile, zlib.error)

_DIRECTORY_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_IN_ZIP64_FIELD = 0xFFFFFFFF
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


def members(archive: Entry, file: IO[bytes]) -> Iterator[Entry]:
    for info in directory(file):
        if info.filename.endswith("/"):
            continue
        if info.flag_bits & 1 or info.compress_type not in _METHODS:
            raise FlowsError(f"{archive.label} is encrypted or unusually compressed: unzip it first")
        archive.budget.spend(info.file_size)
        member = archive.member(info.filename, info.file_size)
        try:
            member.start(_open(file, info))
        except MEMBER_ERRORS as error:
            member.problem = f"is damaged ({error})"
        yield member


def directory(file: IO[bytes]) -> Iterator[zipfile.ZipInfo]:
    position, end = _find_directory(file)
    while position < end:
        file.seek(position)
        fields = _DIRECTORY_ENTRY.unpack(read_exactly(file, _DIRECTORY_ENTRY.size))
        magic, flags, method, crc, packed, size, name_bytes, extra_bytes, comment_bytes, offset = fields
        if magic != b"PK\x01\x02":
            raise ValueError("its directory is damaged")
        info = zipfile.ZipInfo(_decode_name(read_exactly(file, name_bytes)))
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


def _decode_name(name: bytes) -> str:
    try:  # many programs write UTF-8 without setting the flag that says so
        text = name.decode("utf-8")
    except UnicodeDecodeError:
        text = name.decode("cp437")
    return text.replace("\\", "/").removeprefix("./")


def _open(file: IO[bytes], info: zipfile.ZipInfo) -> IO[bytes]:
    file.seek(info.header_offset)
    magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(read_exactly(file, _LOCAL_HEADER.size))
    if magic != b"PK\x03\x04":
        raise zipfile.BadZipFile("bad header")
    file.seek(name_bytes + extra_bytes, io.SEEK_CUR)
    return cast(IO[bytes], zipfile.ZipExtFile(file, "r", info))
