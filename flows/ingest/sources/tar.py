"""A tar archive's members, front to back.

The standard library's reader remembers every member and takes longer over a header than a small PNG takes
to decode. This one keeps nothing. It reads the ustar, GNU and pax dialects.
"""

import re
from collections.abc import Iterator
from typing import IO, cast

from flows.ingest.sources.entry import Entry, read_exactly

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


def members(archive: Entry) -> Iterator[Entry]:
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
        name = (extended.get(b"path") or _name(header)).decode("utf-8", "surrogateescape")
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


def _name(header: bytes) -> bytes:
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
