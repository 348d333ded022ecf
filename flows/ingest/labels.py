"""The labels of `flows prepare --labels`, by one rule.

Labels that the source states come first: in the images' own file, in a file of labels beside it, in a table
or in a file beside each image. Folders are classes only if it states nothing else, and shards never are. A
table that cannot be used is refused. Each split is labelled by itself, and all share one numbering.
"""

import contextlib
import gzip
import io
import logging
import os
import sqlite3
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np

from flows.data.arrays import NPY_MAGIC, read_header
from flows.data.labels import checked_labels
from flows.data.options import MAX_CLASSES, Budget
from flows.data.tables import whole_number
from flows.errors import FlowsError, file_errors
from flows.ingest import label_tables, names
from flows.ingest.entry import FileEntry, Origin, ReadContext, read_exactly
from flows.ingest.label_tables import ImageIndex, Statement
from flows.ingest.options import MAX_IMAGE_BYTES
from flows.ingest.staging import Staging, positions_by
from flows.ingest.unpickle import ForeignObject, load_arrays

log = logging.getLogger("flows")

_IDX_LABELS = b"\0\0\x08\x01"
_NAME_LISTS = ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt", "label.labels.txt")


class FoundLabels(NamedTuple):
    numbers: np.ndarray  # int64, for each row
    class_names: list[str] | None
    problems: dict[str | None, FlowsError]  # why a split has no labels


class LabelFinder:
    """Keeps the files that may state labels while the sources are read, since they may follow the images."""

    def __init__(self, context: ReadContext, sources: Sequence[Path]):
        self._options, self._scratch = context.options, context.scratch
        self._arrays: dict[tuple[str, str], np.ndarray] = {}  # of labels, by folder and file name
        self._name_lists: set[tuple[str, ...]] = set()
        self._texts = sqlite3.connect("")  # on disk, since there may be one for each image
        self._texts.execute("CREATE TABLE texts (location BLOB PRIMARY KEY, content BLOB)")
        if self._options.labels_from not in (None, "folders"):
            with file_errors("read", path := Path(self._options.labels_from)):
                self._keep_text(str(path), path.read_bytes())
        files = [source for source in sources if source.is_file()]  # whose labels lie beside them
        wanted = {name for file in files for name in names.label_files(file.name)} | set(_NAME_LISTS)
        for path in {path for folder in {file.parent for file in files} for path in folder.glob("*")}:
            if names.without_compression(path.name.lower()) in wanted and path.is_file():
                self._take_file(path)

    def close(self) -> None:
        self._texts.close()

    def take(self, entry: FileEntry, kind: str | None) -> bool:
        """Keep `entry` if it may hold labels or class names. `kind` is its format of images, if any."""
        stream, place = entry.stream(), (os.path.dirname(entry.location), entry.basename)
        if entry.head.startswith(_IDX_LABELS):
            count = int.from_bytes(read_exactly(stream, 8)[4:])
            self._arrays[place] = np.frombuffer(read_exactly(stream, min(count, MAX_IMAGE_BYTES)), np.uint8)
        elif entry.head.startswith(NPY_MAGIC):
            header = read_header(io.BytesIO(entry.head), entry.location)
            if (
                header.shape[1:] not in ((), (1,))
                or header.dtype.hasobject
                or header.nbytes > MAX_IMAGE_BYTES
            ):
                return False
            self._arrays[place] = np.lib.format.read_array(stream, allow_pickle=False)
        elif entry.basename in _NAME_LISTS:
            self._name_lists.add(self._class_names(entry.basename, stream))
        elif kind == "CSV" or self._options.labels_from:
            return False
        elif entry.basename.endswith(label_tables.SUFFIXES) or names.is_spreadsheet(entry.basename):
            content = b"".join(stream.readlines(MAX_IMAGE_BYTES))
            if entry.problem or stream.read(1):
                limit = f"is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"
                raise FlowsError(f"{entry.location} {entry.problem or limit}: pass --labels-from")
            self._keep_text(entry.location, content)
        else:
            return False
        return True

    def _keep_text(self, location: str, content: bytes) -> None:
        self._texts.execute("INSERT OR REPLACE INTO texts VALUES (?, ?)", (os.fsencode(location), content))

    def _class_names(self, basename: str, stream: IO[bytes]) -> tuple[str, ...]:
        if basename.endswith(".txt"):
            return tuple(filter(None, stream.read(1 << 22).decode("utf-8", "replace").splitlines()))
        with contextlib.suppress(ForeignObject, ValueError, EOFError):
            items = load_arrays(stream, self._scratch)
            found = items.get("fine_label_names", items.get("label_names"))
            return () if found is None else tuple(map(str, found))
        return ()

    def _take_file(self, path: Path) -> None:
        with file_errors("read", path), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            try:
                self.take(FileEntry(str(path), "", None, Budget(path, 0)).start(cast(IO[bytes], file)), None)
            except (EOFError, ValueError, zlib.error) as error:
                raise FlowsError(f"{path} is damaged or cut off: fetch it again") from error

    def resolve(
        self, staging: Staging, rows: np.ndarray, splits: dict[str | None, np.ndarray], is_copy: np.ndarray
    ) -> FoundLabels:
        """The labels of `rows`, whose positions `splits` gives, starting with the training split."""
        origins = list(staging.origins)
        numbers = np.full(len(rows), -1) if self._options.labels_from else rows["label"].astype(np.int64)
        classes = np.full(len(rows), None)  # the name of the class of each row that has no number
        locations, statements = self._statements(staging, rows, is_copy)
        problems, folder_classes = {}, set[str]()
        for split, positions in splits.items():
            unlabelled = {}
            try:
                for number, at in positions_by(rows["origin"][positions]).items():
                    origin, own = origins[number], positions[at]
                    if not self._options.labels_from:
                        classes[own] = origin.class_name
                        if (found := self._beside(origin, rows[own])) is not None:
                            numbers[own] = found
                    if classes[own[0]] is None and numbers[own].min() < 0:
                        unlabelled[origin] = own
                if not unlabelled:
                    continue
                if sum(map(len, unlabelled.values())) < len(positions):
                    raise FlowsError(
                        f"{_show(next(iter(unlabelled)))} has no labels, but other images have them"
                    )
                images = [locations[file] for file in rows["file"][positions]] if statements else []
                if stated := self._stated_labels(images, statements, folder_classes):
                    classes[positions] = stated
                    continue
                by_folder = _by_folder(
                    list(unlabelled), folder_classes, self._options.labels_from == "folders"
                )
                folder_classes = folder_classes or set(by_folder.values())
                for origin, own in unlabelled.items():
                    classes[own] = by_folder[origin]
            except FlowsError as error:
                problems[split] = FlowsError(f"--labels: {error}")
                numbers[positions], classes[positions] = -1, None
        class_names = _number_classes(classes, numbers, keep_numbers=not folder_classes)
        return FoundLabels(numbers, class_names or self._names_for(numbers, origins), problems)

    def _beside(self, origin: Origin, rows: np.ndarray) -> np.ndarray | None:
        """The labels in the file beside an idx or .npy file."""
        (folder, basename), patches = os.path.split(origin.location), self._options.patches or 1
        for name in names.label_files(basename) if origin.metadata.has_label_file else ():
            if (found := self._arrays.get((folder, name))) is None:
                continue
            if rows["start"][0] < 0:  # of a split that is not wanted
                return np.zeros(1, np.int64)
            return checked_labels(found, len(rows) // patches, os.path.join(folder, name)).repeat(patches)
        return None

    def _statements(
        self, staging: Staging, rows: np.ndarray, is_copy: np.ndarray
    ) -> tuple[list[str], list[Statement]]:
        """The location of each file of `staging`, and what the text files say of those that are images."""
        in_folder = staging.of_origins(rows, lambda origin: origin.is_folder).astype(bool)
        if not (self._texts.total_changes and in_folder.any()):
            return [], []
        locations = staging.locations()
        images = dict.fromkeys(locations[file] for file in rows["file"][in_folder])
        index = ImageIndex(images, {locations[file] for file in rows["file"][is_copy]})
        folders = {name for origin in staging.origins for name in origin.folders.split("/") if name}
        texts = ((os.fsdecode(name), text) for name, text in self._texts.execute("SELECT * FROM texts"))
        return locations, label_tables.read_statements(texts, index, folders, self._options.label_column)

    def _stated_labels(self, images: list[str], statements: list[Statement], known: set[str]) -> list[str]:
        """The class of each of a split's images, or nothing if no table or file speaks of them."""
        own, merged = set(images), dict[str, tuple[str, str]]()
        relevant = [found for found in statements if not found.labels or not own.isdisjoint(found.labels)]
        for name, labels, problem in relevant:
            for image in () if problem else own.intersection(labels):
                label, first = merged.setdefault(image, (labels[image], name))
                if label != labels[image]:
                    raise FlowsError(
                        f"{first} and {name} give {image} different labels: pick one with --labels-from"
                    )
        missing = next((image for image in images if image not in merged), None)
        if merged and missing is None:
            stray = next((image for image in images if known and merged[image][0] not in known), None)
            if stray:
                label, name = merged[stray]
                raise FlowsError(f"{name} gives {stray} the class {label}, for which there is no folder")
            log.info("took the labels of %s images from %s", f"{len(own):,}", merged[images[0]][1])
            return [merged[image][0] for image in images]
        if relevant:
            worst = max(relevant, key=lambda found: (bool(found.labels), bool(found.problem)))
            cause = worst.problem or f"there is no label for {missing} in {worst.name}"
            raise FlowsError(
                f"{names.printable(cause)}. If the folders are the classes, pass --labels-from folders"
            )
        if self._options.labels_from not in (None, "folders"):
            raise FlowsError(f"{self._options.labels_from} states no label for {missing or 'these images'}")
        return []

    def _names_for(self, numbers: np.ndarray, origins: list[Origin]) -> list[str] | None:
        """The class names that came with numbered labels."""
        stated = {origin.metadata.class_names for origin in origins if origin.metadata.class_names}
        if len(stated) > 1:
            raise FlowsError("--labels: the sources name different classes, so their labels do not agree")
        fitting = [found for found in stated or self._name_lists if len(found) > numbers.max()]
        return list(fitting[0]) if len(fitting) == 1 else None


def _number_classes(classes: np.ndarray, numbers: np.ndarray, keep_numbers: bool) -> list[str] | None:
    """Fill in `numbers` for the rows that have a class, and return the class names in their order. With
    `keep_numbers`, classes that are all whole numbers keep them, and have no names."""
    named = classes.astype(bool)
    distinct = sorted(set(classes[named]), key=names.natural_key)
    own = [whole_number(name) for name in distinct]
    are_numbers = keep_numbers and all(number is not None and 0 <= number < MAX_CLASSES for number in own)
    if len(distinct) > MAX_CLASSES:
        raise FlowsError(f"--labels: there are {len(distinct):,} classes, past the limit of {MAX_CLASSES:,}")
    if not are_numbers and distinct and numbers.max() >= 0:
        raise FlowsError(f"--labels: some images have numbers as labels, and others names ({distinct[0]})")
    number_of = dict(zip(distinct, own if are_numbers else range(len(distinct)), strict=True))
    numbers[named] = [number_of[name] for name in classes[named]]
    return None if are_numbers else list(map(names.printable, distinct))


def _by_folder(origins: list[Origin], known: set[str], trust_folders: bool) -> dict[Origin, str]:
    """The class of each origin: its folder that is one of the `known` classes of an earlier split, or else
    its folder at the first level where the paths differ."""
    paths = {origin: origin.folders.split("/") for origin in origins}
    if known:
        class_of = {origin: name for origin, path in paths.items() for name in path if name in known}
    else:
        shards = set() if trust_folders else names.shards({name for path in paths.values() for name in path})
        paths = {origin: [name for name in path if name not in shards] for origin, path in paths.items()}
        level = len(os.path.commonprefix(list(paths.values())))
        class_of = {origin: path[level] for origin, path in paths.items() if len(path) > level}
        known = set(class_of.values())
        if not known:
            such_as = f" (folders such as {min(shards)} are shards, not classes)" if shards else ""
            raise FlowsError(
                f"{_show(origins[0])} has no labels{such_as}: put the images in a folder for each class, "
                "give their table with --labels-from, or drop --labels"
            )
        for origin, path in paths.items():
            if path[level + 1 :] and path[-1] in known - {path[level]} and not trust_folders:
                raise FlowsError(
                    f"{_show(origin)} may be of the class {path[level]} or {path[-1]}: remove it if it is a "
                    "partial copy, or pass --labels-from folders to take the first"
                )
    if stray := next((origin for origin in origins if origin not in class_of), None):
        raise FlowsError(
            f"the images in {_show(stray)} are in none of the class folders "
            f"({', '.join(sorted(known)[:5])}): move or remove them"
        )
    return class_of


def _show(origin: Origin) -> str:
    return names.printable(origin.location or ".")
