"""Walking sources: recognise each file by its content, look inside archives, and pass over the clutter."""

import bz2
import gzip
import hashlib
import itertools
import logging
import lzma
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

from flows.data.arrays import NPY_MAGIC, ZIP_MAGIC
from flows.data.options import MAX_IMAGE_BYTES, MAX_NESTING, Budget
from flows.errors import FlowsError
from flows.ingest import containers, names, records, saved_arrays, tiff
from flows.ingest.classes import Classes
from flows.ingest.decode import image_format, is_tiff
from flows.ingest.entry import Entry, Piece, Place, Request
from flows.ingest.names import Part
from flows.ingest.picture import BrokenImage, Picture
from flows.ingest.selection import Selection

log = logging.getLogger("flows")

Reader = Callable[[Entry, Request], Iterator[Piece]]

# Formats whose files hold many images: how to recognise each, and its reader. CIFAR's binary format has no
# signature, so its test is weak: it comes last, unless the file's name speaks for it too.
_FORMATS: dict[str, tuple[Callable[[Entry], Any], Reader]] = {
    "TFRecord": (lambda entry: records.is_tfrecord(entry.head), records.read_tfrecords),
    "npy": (lambda entry: entry.head.startswith(NPY_MAGIC), saved_arrays.read_npy),
    "npz": (lambda entry: _is_npz(entry), saved_arrays.read_npz),
    "parquet": (lambda entry: entry.head.startswith(records.PARQUET_MAGIC), records.read_parquet),
    "HDF5": (saved_arrays.is_hdf5, saved_arrays.read_hdf5),
    "MATLAB": (saved_arrays.is_matlab, saved_arrays.read_matlab),
    "LMDB": (records.is_lmdb, records.read_lmdb),
    "idx": (lambda entry: entry.head.startswith(records.IDX_MAGIC), records.read_idx),
    "pickle": (saved_arrays.is_pickle, saved_arrays.read_pickle),
    "CIFAR binary": (records.cifar_classes, records.read_cifar),
}
# Beside other images these are mostly annotations or a model's weights, so they are read only if named, or
# if there is nothing else.
_DOUBTFUL = ("HDF5", "MATLAB", "LMDB")
_UNREAD = Piece("", b"")
_IMAGE_FILES = "image files"
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}
_DAMAGE = (EOFError, ValueError, RuntimeError, struct.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class Walk:
    """Iterates over (place, piece) in the order of storage, sparing what `selection` does not want."""

    def __init__(
        self,
        sources: Sequence[Path],
        request: Request,
        selection: Selection,
        classes: Classes | None,
        earlier_outputs: set[Path],
    ):
        self._sources, self._request, self._selection, self._classes = sources, request, selection, classes
        self._outputs = {output.resolve() for output in earlier_outputs}
        self._prefix = b""
        self._first_of_kind: dict[tuple[str, bool], str] = {}
        self._seen: dict[tuple[str, bytes], tuple[str, int]] = {}
        self._has_doubtful = self._has_images = False
        self._unread: str | None = None
        self.passed_over = self.raw_files = self.thumbnails = 0
        self.first_passed_over: list[str] = []

    def __iter__(self) -> Iterator[tuple[Place, Piece]]:
        yield from self._sources_in_turn()
        if self._has_doubtful and not self._has_images:
            self._request = self._request._replace(is_last_resort=True)
            self.passed_over, self.raw_files, self.first_passed_over = 0, 0, []
            yield from self._sources_in_turn()
        elif self._unread:
            log.warning(
                "%s is not read, as there are other images: name it as a source to take it", self._unread
            )

    def _sources_in_turn(self) -> Iterator[tuple[Place, Piece]]:
        for number, source in enumerate(self._sources):
            self._prefix, self._first_of_kind = number.to_bytes(4, "big"), {}
            # A lone source is what the user means, whatever it is called.
            for entry in containers.on_disk(source, source.name if len(self._sources) > 1 else ""):
                yield from self._visit(entry)

    def _visit(self, entry: Entry) -> Iterator[tuple[Place, Piece]]:
        try:
            if not entry.given and (names.is_hidden(entry.name.partition("/")[2]) or self._is_output(entry)):
                self._pass_over(entry)
            elif entry.depth > MAX_NESTING:
                raise FlowsError(
                    f"{entry.label} is nested past the limit of {MAX_NESTING} archives: unpack it"
                )
            elif names.is_raw(entry.basename):
                self.raw_files += 1
                self._pass_over(entry)
            elif entry.basename.endswith(".bin") and records.cifar_classes(entry):
                yield from self._file_of_images(entry, "CIFAR binary")
            elif image_format(entry.head) and not records.is_tfrecord(entry.head):
                yield from self._image(entry)
            else:
                yield from self._other(entry)
        except BrokenImage as error:
            raise FlowsError(f"{entry.label} {error}: {error.advice}") from error
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise FlowsError(f"cannot read or unpack {entry.label}: {error.strerror}") from error
            raise FlowsError(f"{entry.label} is damaged or cut off ({error}): fetch it again") from error

    def _other(self, entry: Entry) -> Iterator[tuple[Place, Piece]]:
        kind = next((kind for kind, (matches, _) in _FORMATS.items() if matches(entry)), None)
        if containers.is_tar(entry.head):
            for member in containers.in_tar(entry):
                yield from self._visit(member)
        elif kind is None and entry.head.startswith(ZIP_MAGIC):
            with entry.on_disk(self._request.scratch) as file:
                for member in containers.in_zip(entry, file):
                    yield from self._visit(member)
        elif kind is None and entry.head[:3] in _COMPRESSIONS:
            with _COMPRESSIONS[entry.head[:3]](entry.stream()) as stream:
                inner = _unpacked(entry, stream)
                yield from self._visit(inner)
                while inner.rest and inner.rest.read(1 << 20):  # its checksum comes last
                    pass
        elif names.claims_image(entry.basename) and kind is None:
            yield from self._image(entry)  # a broken one
        elif self._classes and self._classes.take(entry):
            pass
        elif names.is_labels(entry.basename) and not entry.given:
            self._pass_over(entry)
        elif kind in _DOUBTFUL and not (entry.given or self._request.is_last_resort):
            self._has_doubtful, self._unread = True, self._unread or entry.label
            self._pass_over(entry)
        elif kind:
            yield from self._file_of_images(entry, kind)
        elif names.claims_data(entry.basename) or (
            self._request.is_last_resort and entry.basename.endswith((".h5", ".hdf5", ".mat", "data.mdb"))
        ):
            problem = entry.problem or "is empty, damaged, or in a format that cannot be read"
            raise FlowsError(f"{entry.label} {problem}: fetch it again, unpack it, or move it away")
        else:
            self._pass_over(entry)

    def _image(self, entry: Entry) -> Iterator[tuple[Place, Piece]]:
        place = self._place(entry, self._selection.part_of_image(entry.name), _IMAGE_FILES)
        if not self._wants(entry, place, _UNREAD):
            return
        self.thumbnails += names.is_thumbnail(entry.name)
        if not is_tiff(entry.head):
            yield place, Piece(entry.label, _content(entry))
            return
        with entry.on_disk(self._request.scratch) as file:  # it may be a stack of gigabytes
            for picture in tiff.read_tiff(file, self._request.options.layout, self._request.scratch):
                yield place, Piece(entry.label, picture)

    def _file_of_images(self, entry: Entry, kind: str) -> Iterator[tuple[Place, Piece]]:
        pieces = _FORMATS[kind][1](entry, self._request)
        first, part = next(pieces, None), names.part_of_file(entry.name)
        self._has_doubtful |= kind == "npy"  # an array [H, W] may be an image
        if first is None or self._is_copy(entry, first):
            self._pass_over(entry)
            return
        place = self._place(entry, part._replace(split=first.about.split or part.split), kind)
        if self._wants(entry, place, first):
            for piece in itertools.chain([first], pieces):
                yield place, piece

    def _place(self, entry: Entry, part: Part, kind: str) -> Place:
        key = self._prefix + names.natural_key(entry.name)
        return Place(key, part, kind, entry.budget.path, entry.name.rpartition("/")[0])

    def _wants(self, entry: Entry, place: Place, first: Piece) -> bool:
        """A source with images in two forms most likely holds them twice, so it is refused."""
        self._has_images = True
        if not self._selection.wants(place.part, entry.label):
            if self._classes:  # the classes of the other splits count too
                self._classes.codes(place, first, 0)
            return False
        self._first_of_kind.setdefault(
            (place.format, place.format == _IMAGE_FILES and entry.depth > 0), entry.label
        )
        if len(self._first_of_kind) > 1:
            one, other = self._first_of_kind.values()
            raise FlowsError(
                f"{one} and {other} hold images in different forms, perhaps the same ones: "
                "give the files or folders that you mean as the sources"
            )
        return True

    def _is_copy(self, entry: Entry, first: Piece) -> bool:
        """Downloaders leave a set both packed and unpacked: the same name and start, at another depth."""
        if isinstance(first.data, Picture) and first.data.depth is None:
            return False  # an array that is one image, of which there may be millions
        start = first.data.values.tobytes() if isinstance(first.data, Picture) else repr(first.data).encode()
        key = entry.basename, hashlib.sha256(start).digest()
        label, depth = self._seen.setdefault(key, (entry.label, entry.depth))
        if depth != entry.depth:
            log.info("%s is a copy of %s, and is read once", entry.label, label)
        return depth != entry.depth

    def _is_output(self, entry: Entry) -> bool:
        return (
            entry.label.endswith(".npy") and entry.path is not None and entry.path.resolve() in self._outputs
        )

    def _pass_over(self, entry: Entry) -> None:
        if entry.given and len(self._sources) > 1:
            log.warning("passing over %s, which adds no images", entry.label)
        self.passed_over += 1
        if len(self.first_passed_over) < 3:
            self.first_passed_over.append(names.printable(entry.label.rpartition("/")[2]))


def _is_npz(entry: Entry) -> bool:
    """A zip whose first member is an array, unless it is called .zip: then it holds files to read in turn."""
    if not entry.head.startswith(ZIP_MAGIC) or entry.basename.endswith(".zip"):
        return False
    return entry.head[30 : 30 + int.from_bytes(entry.head[26:28], "little")].endswith(b".npy")


def _content(entry: Entry) -> bytes | BrokenImage:
    """An image file's bytes, or why they cannot be had."""
    if entry.problem or entry.rest is None:
        return BrokenImage(entry.problem) if entry.problem else entry.head
    too_large = BrokenImage(f"is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB for one image")
    if entry.size and entry.size > MAX_IMAGE_BYTES:
        return too_large
    try:
        data = entry.head + entry.rest.read(entry.size or MAX_IMAGE_BYTES)
    except containers.ZIP_ERRORS as error:
        return BrokenImage(f"is damaged ({error})")
    return too_large if len(data) > MAX_IMAGE_BYTES else data


class _Metered:
    def __init__(self, stream: IO[bytes], budget: Budget):
        self._stream, self._budget = stream, budget

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._budget.spend(len(data))
        return data


def _unpacked(entry: Entry, stream: IO[bytes]) -> Entry:
    name = names.without_compression(entry.name)
    inner = Entry(entry.label, name, None, entry.budget, given=entry.given, depth=entry.depth + 1)
    return inner.start(cast(IO[bytes], _Metered(stream, entry.budget)))
