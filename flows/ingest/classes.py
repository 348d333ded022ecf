"""The labels of `prepare --labels`: stored with each image, in a file of their own, or told by folders.

A source is read once and in any order, so a file of labels may come after its images, and the classes are
known only at the end. Until then an image without a label of its own carries a code for its origin.
"""

import gzip
import io
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np

from flows.data.arrays import NPY_MAGIC, read_header
from flows.data.labels import checked_labels
from flows.data.options import MAX_CLASSES, Budget
from flows.errors import FlowsError, file_errors
from flows.ingest import names
from flows.ingest.entry import Entry, Piece, Place, read_exactly
from flows.ingest.unpickle import ForeignObject, load_arrays

_IDX_LABELS = b"\0\0\x08\x01"
_NAME_LISTS = ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt", "label.labels.txt")
_MAX_BYTES = 1 << 28


class _Origin(NamedTuple):
    split: str | None
    folders: tuple[str, ...]  # within the source
    class_name: str | None  # if the format states it
    file: str | None  # the label of a file of images that may have a file of labels


class Classes:
    def __init__(self, scratch: Path, sources: Sequence[Path]):
        self._scratch = scratch
        self._origins: dict[_Origin, int] = {}
        self._files: dict[str, dict[str, np.ndarray]] = {}  # of labels, by name and folder
        self._stated: set[tuple[str, ...]] = set()  # lists of class names that came with images
        self._listed: set[tuple[str, ...]] = set()  # and those that lay beside them
        self._look_beside([source for source in sources if source.is_file()])

    def codes(self, place: Place, piece: Piece, count: int) -> np.ndarray:
        """The labels of a piece's images, or a negative code for their origin."""
        if piece.about.class_names:
            self._stated.add(piece.about.class_names)
        if isinstance(piece.labels, np.ndarray):
            return piece.labels
        file = piece.label if piece.about.has_label_file else None
        origin = _Origin(place.part.split, tuple(place.folder.split("/")), piece.labels, file)
        return np.full(count, -1 - self._origins.setdefault(origin, len(self._origins)), np.int64)

    def take(self, entry: Entry) -> bool:
        """Read `entry` if it is a file of labels or of class names."""
        stream = entry.stream()
        if entry.head.startswith(_IDX_LABELS):
            count = int.from_bytes(read_exactly(stream, 8)[4:])
            labels = np.frombuffer(read_exactly(stream, min(count, _MAX_BYTES)), np.uint8)
        elif entry.head.startswith(NPY_MAGIC):
            header = read_header(io.BytesIO(entry.head), entry.label)
            if header.shape[1:] not in ((), (1,)) or header.dtype.hasobject or header.nbytes > _MAX_BYTES:
                return False
            labels = np.lib.format.read_array(stream, allow_pickle=False)
        elif entry.basename in _NAME_LISTS:
            self._listed.add(self._class_names(entry.basename, stream))
            return True
        else:
            return False
        self._files.setdefault(entry.basename, {})[os.path.dirname(entry.label)] = labels
        return True

    def _class_names(self, basename: str, stream: IO[bytes]) -> tuple[str, ...]:
        if basename.endswith(".txt"):
            return tuple(filter(None, stream.read(1 << 22).decode("utf-8", "replace").splitlines()))
        try:
            items = load_arrays(stream, self._scratch)
        except (ForeignObject, ValueError, EOFError):
            return ()
        found = items.get("fine_label_names", items.get("label_names"))
        return () if found is None else tuple(map(str, found))

    def _look_beside(self, files: list[Path]) -> None:
        """A file that is given by name has its labels in its folder."""
        wanted = {name for file in files for name in names.label_files(file.name)} | set(_NAME_LISTS)
        for folder in {file.parent for file in files}:
            for path in folder.glob("*"):
                if names.without_compression(path.name.lower()) in wanted and path.is_file():
                    self._take_file(path)

    def _take_file(self, path: Path) -> None:
        with file_errors("read", path), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            try:
                self.take(Entry(str(path), "", None, Budget(path, 0)).start(cast(IO[bytes], file)))
            except (EOFError, ValueError, zlib.error) as error:
                raise FlowsError(f"{path} is damaged or cut off: fetch it again") from error

    def resolve(self, codes: np.ndarray, reference: str | None) -> tuple[np.ndarray, list[str] | None]:
        """The labels for `codes`, and the class names. The class folders of the split `reference` give the
        numbers, so that all splits agree even if one lacks a class."""
        origins, labels = list(self._origins), codes.copy()
        unlabelled = []
        for code in np.unique(codes[codes < 0]):
            origin = origins[-1 - code]
            if (
                origin.file
                and (found := self._labels_of(origin.file, int((codes == code).sum()))) is not None
            ):
                labels[codes == code] = found
            else:
                unlabelled.append(origin)
        if not unlabelled:
            return labels, self._names_for(labels)
        if labels.max() >= 0:
            raise FlowsError(f"--labels: {_show(unlabelled[0])} has no labels, but other images have them")
        if all(origin.class_name is not None for origin in unlabelled):
            name_of = {origin: origin.class_name for origin in origins if origin.class_name is not None}
        else:
            deciding = [origin for origin in origins if reference and origin.split == reference] or unlabelled
            name_of = _by_folder(deciding, unlabelled)
        classes = sorted(set(name_of.values()), key=names.natural_key)
        if len(classes) > MAX_CLASSES:
            raise FlowsError(
                f"--labels: there are {len(classes):,} classes, past the limit of {MAX_CLASSES:,}"
            )
        number_of = {name: number for number, name in enumerate(classes)}
        numbers = np.array([number_of[name_of[origin]] if origin in name_of else -1 for origin in origins])
        return numbers[-1 - codes], list(map(names.printable, classes))

    def _labels_of(self, file: str, count: int) -> np.ndarray | None:
        folder, basename = os.path.split(file)
        for name in names.label_files(basename):
            if folder in self._files.get(name, {}):
                return checked_labels(self._files[name][folder], count, os.path.join(folder, name))
        return None

    def _names_for(self, labels: np.ndarray) -> list[str] | None:
        if len(self._stated) > 1:
            raise FlowsError("--labels: the sources name different classes, so their labels do not agree")
        fitting = [found for found in self._stated or self._listed if len(found) > labels.max()]
        return list(fitting[0]) if len(fitting) == 1 else None


def _by_folder(deciding: list[_Origin], taken: list[_Origin]) -> dict[_Origin, str]:
    """The class of each origin: its folder at the first level where the folders of `deciding` differ."""
    level = len(os.path.commonprefix([origin.folders for origin in deciding]))
    if all(len(origin.folders) == level for origin in deciding):
        raise FlowsError(
            f"--labels: {_show(taken[0])} has no labels: put the images in a folder for each class, give "
            "their file of labels with them, or drop --labels"
        )
    name_of = {origin: origin.folders[level] for origin in deciding if len(origin.folders) > level}
    classes, placed = set(name_of.values()), set(deciding)
    for origin in taken:
        known = [] if origin in placed else [name for name in origin.folders if name in classes]
        if known:
            name_of[origin] = known[-1]
        elif origin not in name_of:
            raise FlowsError(
                f"--labels: the images in {_show(origin)} are in none of the class folders "
                f"({', '.join(sorted(classes)[:5])}): move or remove them"
            )
    return name_of


def _show(origin: _Origin) -> str:
    return names.printable(origin.file or "/".join(origin.folders).strip("/") or "the source")
