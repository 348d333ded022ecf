"""Walking sources: recognise each file by its content, look inside archives, and pass over the clutter."""

import bz2
import gzip
import itertools
import logging
import lzma
import os
import struct
import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

from flows.data.arrays import NPY_MAGIC, ZIP_MAGIC
from flows.data.options import Budget
from flows.errors import FlowsError
from flows.ingest import containers, names, records, saved_arrays, tiff
from flows.ingest.decode import image_format, is_tiff
from flows.ingest.decoded import BrokenImage, Decoded
from flows.ingest.entry import Chunk, FileEntry, Found, Origin, ReadContext
from flows.ingest.labels import LabelFinder
from flows.ingest.names import Subset
from flows.ingest.options import MAX_IMAGE_BYTES, MAX_NESTING
from flows.ingest.selection import Selection

log = logging.getLogger("flows")

# Formats whose files hold many images: how to recognise each, and its reader. CIFAR's binary format has no
# signature, so its test is weak: it comes last, unless the file's name speaks for it too.
_FORMATS: dict[
    str, tuple[Callable[[FileEntry], Any], Callable[[FileEntry, ReadContext], Iterator[Chunk]]]
] = {
    "TFRecord": (records.is_tfrecord, records.read_tfrecords),
    "npy": (lambda entry: entry.head.startswith(NPY_MAGIC), saved_arrays.read_npy),
    "npz": (saved_arrays.is_npz, saved_arrays.read_npz),
    "parquet": (lambda entry: entry.head.startswith(b"PAR1"), records.read_parquet),
    "HDF5": (saved_arrays.is_hdf5, saved_arrays.read_hdf5),
    "MATLAB": (saved_arrays.is_matlab, saved_arrays.read_matlab),
    "LMDB": (records.is_lmdb, records.read_lmdb),
    "idx": (lambda entry: entry.head.startswith(records.IDX_MAGIC), records.read_idx),
    "pickle": (saved_arrays.is_pickle, saved_arrays.read_pickle),
    "CSV": (saved_arrays.is_pixel_table, saved_arrays.read_pixel_table),
    "CIFAR binary": (records.cifar_classes, records.read_cifar),
}
# Beside other images these are mostly annotations or a model's weights, so they are read only if named, or
# if there is nothing else.
_LAST_RESORTS = ("HDF5", "MATLAB", "LMDB", "CSV")
_IMAGE_FILES = "image files"
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}
_DAMAGE = (EOFError, ValueError, RuntimeError, struct.error, lzma.LZMAError, tarfile.TarError)


class Walk:
    """Iterates over the images of the sources in the order of storage, without reading those that
    `selection` rules out. Files that may state labels go to `labels`."""

    def __init__(
        self,
        sources: Sequence[Path],
        context: ReadContext,
        selection: Selection,
        labels: LabelFinder | None,
        earlier_outputs: set[Path],
    ):
        self._sources, self._context, self._selection, self._labels = sources, context, selection, labels
        self._earlier_outputs = earlier_outputs
        self._source_key = b""
        self._first_of_format: dict[str, str] = {}
        self._has_last_resort = self._has_images = False
        self._unread: str | None = None
        self.passed_over = self.raw_files = 0
        self.first_passed_over: list[str] = []

    def __iter__(self) -> Iterator[Found]:
        yield from self._sources_in_turn()
        if self._has_last_resort and not self._has_images:
            self._context = self._context._replace(is_last_resort=True)
            self.passed_over, self.raw_files, self.first_passed_over = 0, 0, []
            yield from self._sources_in_turn()
        elif self._unread:
            log.warning(
                "%s is not read, as there are other images: name it as a source to take it", self._unread
            )

    def _sources_in_turn(self) -> Iterator[Found]:
        for number, source in enumerate(self._sources):
            self._source_key, self._first_of_format = number.to_bytes(4, "big"), {}
            # A lone source is what the user means, whatever it is called.
            for entry in containers.on_disk(source, source.name if len(self._sources) > 1 else ""):
                yield from self._visit(entry)

    def _visit(self, entry: FileEntry) -> Iterator[Found]:
        try:
            if not entry.is_given and (
                names.is_hidden(entry.name.partition("/")[2]) or self._is_output(entry)
            ):
                self._pass_over(entry)
            elif entry.depth > MAX_NESTING:
                raise FlowsError(
                    f"{entry.location} is nested past the limit of {MAX_NESTING} archives: unpack it"
                )
            elif names.is_raw(entry.basename):
                self.raw_files += 1
                self._pass_over(entry)
            elif entry.basename.endswith(".bin") and records.cifar_classes(entry):
                yield from self._file_of_images(entry, "CIFAR binary")
            elif image_format(entry.head) and not records.is_tfrecord(entry):
                yield from self._image(entry)
            else:
                yield from self._other(entry)
        except BrokenImage as error:
            raise FlowsError(f"{entry.location} {error}: {error.advice}") from error
        except (*_DAMAGE, *containers.ZIP_ERRORS, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise FlowsError(f"cannot read or unpack {entry.location}: {error.strerror}") from error
            raise FlowsError(f"{entry.location} is damaged or cut off ({error}): fetch it again") from error

    def _other(self, entry: FileEntry) -> Iterator[Found]:
        kind = next((kind for kind, (matches, _) in _FORMATS.items() if matches(entry)), None)
        if containers.is_tar(entry.head):
            for member in containers.in_tar(entry):
                yield from self._visit(member)
        elif kind is None and entry.head.startswith(ZIP_MAGIC) and not names.is_spreadsheet(entry.basename):
            with entry.on_disk(self._context.scratch) as file:
                for member in containers.in_zip(entry, file):
                    yield from self._visit(member)
        elif kind is None and entry.head[:3] in _COMPRESSIONS:
            with _COMPRESSIONS[entry.head[:3]](entry.stream()) as stream:
                inner = _decompressed(entry, stream)
                yield from self._visit(inner)
                while inner.rest and inner.rest.read(1 << 20):  # its checksum comes last
                    pass
        elif names.claims_image(entry.basename) and kind is None:
            yield from self._image(entry)  # a broken one
        elif self._selection.is_split_list(entry.location) or (
            self._labels and self._labels.take(entry, kind)
        ):
            pass
        elif names.is_labels(entry.basename) and not entry.is_given:
            self._pass_over(entry)
        elif kind in _LAST_RESORTS and not (entry.is_given or self._context.is_last_resort):
            self._has_last_resort, self._unread = True, self._unread or entry.location
            self._pass_over(entry)
        elif kind:
            yield from self._file_of_images(entry, kind)
        elif names.claims_data(entry.basename) or (
            self._context.is_last_resort and entry.basename.endswith((".h5", ".hdf5", ".mat", "data.mdb"))
        ):
            problem = entry.problem or "is empty, damaged, or in a format that cannot be read"
            raise FlowsError(f"{entry.location} {problem}: fetch it again, unpack it, or move it away")
        else:
            self._pass_over(entry)

    def _image(self, entry: FileEntry) -> Iterator[Found]:
        subset, chunk = self._selection.subset_of_image(entry.name), Chunk(entry.location, None)
        if not self._wants(entry, subset, _IMAGE_FILES):
            if self._labels:  # the classes of the other splits count too
                yield self._found(chunk, entry, subset, _IMAGE_FILES)
            return
        if not is_tiff(entry.head):
            yield self._found(chunk._replace(data=_content(entry)), entry, subset, _IMAGE_FILES)
            return
        with entry.on_disk(self._context.scratch) as file:  # it may be a stack of gigabytes
            for page in tiff.read_tiff(file, self._context.options.layout, self._context.scratch):
                yield self._found(chunk._replace(data=page), entry, subset, _IMAGE_FILES)

    def _file_of_images(self, entry: FileEntry, kind: str) -> Iterator[Found]:
        self._has_last_resort |= kind == "npy"  # an array [H, W] may be an image
        named, is_empty = names.subset_of_file(entry.name), True
        for split, chunks in itertools.groupby(_FORMATS[kind][1](entry, self._context), _stated_split):
            subset, is_empty = named._replace(split=split or named.split), False
            if not self._wants(entry, subset, kind):
                yield self._found(next(chunks)._replace(data=None), entry, subset, kind)
                return
            for chunk in chunks:
                yield self._found(chunk, entry, subset, kind)
        if is_empty:
            self._pass_over(entry)

    def _found(self, chunk: Chunk, entry: FileEntry, subset: Subset, kind: str) -> Found:
        is_one_array = isinstance(chunk.data, Decoded) and chunk.data.depth is None
        is_folder = kind == _IMAGE_FILES or is_one_array
        origin = Origin(
            os.path.dirname(entry.location) if is_folder else entry.location,
            is_folder,
            entry.name.rpartition("/")[0],
            subset,
            kind,
            entry.budget.path if entry.depth else None,
            chunk.metadata,
            chunk.labels if isinstance(chunk.labels, str) else None,
        )
        return Found(chunk, origin, entry.basename, self._source_key + names.natural_key(entry.name))

    def _wants(self, entry: FileEntry, subset: Subset, kind: str) -> bool:
        """A source with images in two formats most likely holds them twice, so it is refused."""
        self._has_images = True
        if not self._selection.wants(subset, entry.location):
            return False
        self._first_of_format.setdefault(kind, entry.location)
        if len(self._first_of_format) > 1:
            one, other = self._first_of_format.values()
            raise FlowsError(
                f"{one} and {other} hold images in different forms, perhaps the same ones: "
                "give the files or folders that you mean as the sources"
            )
        return True

    def _is_output(self, entry: FileEntry) -> bool:
        path = entry.path
        return (
            entry.location.endswith(".npy") and path is not None and path.resolve() in self._earlier_outputs
        )

    def _pass_over(self, entry: FileEntry) -> None:
        if entry.is_given and len(self._sources) > 1:
            log.warning("passing over %s, which adds no images", entry.location)
        self.passed_over += 1
        if len(self.first_passed_over) < 3:
            self.first_passed_over.append(names.printable(entry.location.rpartition("/")[2]))


def _stated_split(chunk: Chunk) -> str | None:
    return chunk.metadata.split


def _content(entry: FileEntry) -> bytes | BrokenImage:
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


class _BudgetedStream:
    def __init__(self, stream: IO[bytes], budget: Budget):
        self._stream, self._budget = stream, budget

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._budget.spend(len(data))
        return data


def _decompressed(entry: FileEntry, stream: IO[bytes]) -> FileEntry:
    name = names.without_compression(entry.name)
    inner = FileEntry(
        entry.location, name, None, entry.budget, is_given=entry.is_given, depth=entry.depth + 1
    )
    return inner.start(cast(IO[bytes], _BudgetedStream(stream, entry.budget)))
