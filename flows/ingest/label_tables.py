"""Labels that a source states for its image files: in a table keyed by file name, or in a file beside each.

A table is recognised by its content: one of its columns names the images.
"""

import collections
import contextlib
import io
import json
import os
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from flows.data.splits import SPLIT_OF
from flows.data.tables import Line, column_name, read_lines, whole_number
from flows.errors import FlowsError
from flows.ingest import names

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".cls", ".label", ".class")
_ALWAYS_LABELS = (".cls", ".label", ".class")
_LABEL_WORDS = ("label", "class", "category", "target", "cls")  # in order of preference
_IMAGE_NAME = re.compile(rb"\w\.(png|jpe?g|webp|bmp|tiff?)\b", re.IGNORECASE)


class Statement(NamedTuple):
    """What one table, or all the files of one kind beside the images, say."""

    name: str
    labels: dict[str, str]  # by the location of the image
    problem: str | None = None  # why it cannot be used; `labels` then has the images that it names, if known


class ImageIndex:
    """Finds an image from the way a table writes it: with or without folders and extension."""

    def __init__(self, locations: Iterable[str], copies: Collection[str]):
        self._copies = copies
        self._by_ending: dict[tuple[str, ...], list[str]] = collections.defaultdict(list)
        for location in locations:
            parts = _parts(os.path.abspath(location))
            self._by_ending[parts[-1:]].append(location)
            self._by_ending[parts[-2:]].append(location)

    def has(self, cell: str) -> bool:
        return _parts(cell)[-2:] in self._by_ending

    def at(self, path: str) -> list[str]:
        """The images whose path is `path`, but for the extension."""
        parts = _parts(os.path.abspath(path))
        return [
            found for found in self._by_ending.get(parts[-2:], ()) if _parts(os.path.abspath(found)) == parts
        ]

    def named(self, cell: str, table: str) -> list[str]:
        """The images that a cell of `table` fits best."""
        parts, folder = _parts(cell), os.path.dirname(table)
        found = self.at(os.path.join(folder, cell)) or self._by_ending.get(parts[-2:], [])
        if len(found) < 2:
            return found
        split = names.split_of_file(os.path.basename(table).lower())

        def fit(location: str) -> tuple:
            return (
                len(os.path.commonprefix([parts[::-1], _parts(location)[::-1]])),
                split is not None and names.subset_of_folder(location).split == split,
                location.startswith(folder),
                location.lower().endswith(os.path.basename(cell).lower()),
                location not in self._copies,
            )

        best = max(map(fit, found))
        return [location for location in found if fit(location) == best]


def _parts(path: str) -> tuple[str, ...]:
    *folders, basename = names.normalized(path).replace("\\", "/").removeprefix("./").split("/")
    return *folders, names.stem(basename)


def read_statements(
    files: Iterable[tuple[str, bytes]], images: ImageIndex, folders: Collection[str], column: str | None
) -> list[Statement]:
    """What these text files, each a location and its content, say of the images. `folders` are the names of
    the folders that hold images: a table of those lists the classes, and says nothing of any one image."""
    statements = []
    beside: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for location, content in files:
        stem, suffix = os.path.splitext(names.without_compression(location))
        if owners := images.at(stem):
            beside[suffix.lower()].update(dict.fromkeys(owners, _label_in_file(content, column)))
        elif statement := _read_table(location, content, images, folders, column):
            statements.append(statement)
    for suffix, labels in beside.items():
        labels = {image: label for image, label in labels.items() if label}
        if suffix in _ALWAYS_LABELS or (
            labels and (suffix != ".txt" or _look_like_classes([*labels.values()]))
        ):
            statements.append(Statement(f"the {suffix} files beside the images", labels))
    return statements


def _label_in_file(content: bytes, column: str | None) -> str:
    """The one line of a file beside an image, or the label in its JSON object. Empty if it has none."""
    text = content.decode("utf-8-sig", "replace").strip()
    with contextlib.suppress(ValueError, IndexError, RecursionError):
        if not text.startswith("{"):
            return "" if "\n" in text else text
        fields = json.loads(text)
        (at,) = _label_columns(list(fields), column)
        label = list(fields.values())[at]
        return str(label) if isinstance(label, str | int) else ""
    return ""


def _look_like_classes(values: list[str]) -> bool:
    """Classes repeat, unlike captions, boxes and serial numbers. A few single words may all differ."""
    distinct = set(values)
    return len(distinct) <= 0.5 * len(values) or (len(distinct) <= 20 and " " not in "".join(distinct))


def _is_count(text: str) -> bool:
    number = whole_number(text)
    return number is not None and number >= 0


def _cell(line: Line, column: int) -> str:
    return line.cells[column] if column < len(line.cells) else ""


def _label_columns(header: list[str], wanted: str | None) -> list[int]:
    """The one column that is called label, class or the like; or else all with such a word in their name."""
    headings = [column_name(heading) for heading in header]
    for name in [column_name(wanted)] if wanted else _LABEL_WORDS:
        if name in headings:
            return [headings.index(name)]
    return [
        at for at, heading in enumerate(headings) if not wanted and re.search("|".join(_LABEL_WORDS), heading)
    ]


def _read_table(
    location: str, content: bytes, images: ImageIndex, folders: Collection[str], wanted: str | None
) -> Statement | None:
    """None for a file that is not about labels, such as a README or a list of names."""
    basename = names.without_compression(os.path.basename(location)).lower()
    # Any CSV is meant as a table. A text or JSON file is only if its name or the names in it say so.
    has_image_names = basename.endswith(".json") and _IMAGE_NAME.search(content)
    is_meant = (
        wanted or has_image_names or names.is_labels(basename) or not basename.endswith((".txt", ".json"))
    )
    if names.is_spreadsheet(basename):
        return Statement(location, {}, f"{location} is a spreadsheet: save it as CSV")
    try:
        lines = list(read_lines(io.BytesIO(content), location))
    except FlowsError as error:
        return Statement(location, {}, str(error)) if is_meant else None
    width = max((len(line.cells) for line in lines), default=0)
    if not lines and is_meant:
        return Statement(location, {}, f"{location} is empty")
    if width < 2 or "submission" in basename:  # Kaggle's sample submission has made-up labels
        return None
    columns: list[set[str]] = [set() for _ in range(width)]
    for line in lines:
        for values, cell in zip(columns, line.cells, strict=False):
            values.add(cell)
    key, named = _key_column(columns, images)
    if not named:
        lists_classes = any(not values.isdisjoint(folders) for values in columns)
        problem = f"{location} names none of the images (its first row is {', '.join(lines[0].cells)[:80]!r})"
        return Statement(location, {}, problem) if is_meant and not lists_classes else None
    rows = [(line, images.named(_cell(line, key), location)) for line in lines if _cell(line, key) in named]
    header = _header(lines[: lines.index(rows[0][0])], key, wanted)
    try:
        column = _choose_column(location, header.cells if header else [], rows, key, wanted)
        if column is None:
            return None
        name = f"{location} (column {_cell(header, column)})" if header else location
        return Statement(name, _labels_in(location, rows, key, column))
    except FlowsError as error:
        return Statement(location, {image: "" for _, found in rows for image in found}, str(error))


def _header(above: list[Line], key: int, wanted: str | None) -> Line | None:
    """Of the rows above the first image, the one that names a label column, or else the widest."""
    headers = [line for line in above if not names.claims_image(_cell(line, key).lower())]
    return max(
        headers, key=lambda line: (bool(_label_columns(line.cells, wanted)), len(line.cells)), default=None
    )


def _key_column(columns: list[set[str]], images: ImageIndex) -> tuple[int, set[str]]:
    """The column that names the images, and those of its cells that name one which is there. Labels may look
    like the names of 0.png and 1.png, so a column of file names comes first, and one of labels never."""
    has_files = [any(names.claims_image(cell.lower()) for cell in cells) for cells in columns]
    named = [
        set(filter(images.has, cells))
        if (is_files if any(has_files) else set(map(str.lower, cells)).isdisjoint(_LABEL_WORDS))
        else set()
        for cells, is_files in zip(columns, has_files, strict=True)
    ]
    return max(enumerate(named), key=lambda column: len(column[1]))


def _choose_column(
    table: str, header: list[str], rows: list[tuple[Line, list[str]]], key: int, wanted: str | None
) -> int | None:
    """The column of the labels, or None in a table of bounding boxes or of splits."""
    width = max(len(line.cells) for line, _ in rows)
    values = {at: [_cell(line, at) for line, _ in rows] for at in range(max(width, len(header))) if at != key}
    candidates = [at for at in _label_columns(header, wanted) if at != key]
    if not candidates and not wanted:
        words = [at for at in values if any(whole_number(cell) is None for cell in values[at])]
        are_splits = len(values) == 1 and all(cell.lower() in SPLIT_OF for cell in [*values.values()][0])
        if are_splits or (len(values) == 4 and not words and not header):
            return None
        unnamed = list(values) if len(values) == 1 or header else words
        candidates = unnamed if len(unnamed) == 1 and _look_like_classes(values[unnamed[0]]) else []
    if len(candidates) > 1:  # such as true and noisy labels: the true ones are those that the folders confirm
        paths = [found[0].split("/") for _, found in rows]
        candidates = [at for at in candidates if all(map(list.__contains__, paths, values[at]))][:1]
    if not candidates:
        seen = f"its columns are {', '.join(header[:12])}" if header else "it has no header"
        raise FlowsError(
            f"{table} has no one column of {wanted or 'labels'} ({seen}): name it with --label-column"
        )
    return candidates[0]


def _labels_in(table: str, rows: list[tuple[Line, list[str]]], key: int, column: int) -> dict[str, str]:
    labels: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for line, found in rows:
        name, label, where = _cell(line, key), _cell(line, column), f"{table}, row {line.number}"
        if len(found) > 1:
            raise FlowsError(f"{where}: {name} may be {found[0]} or {found[1]}")
        if re.fullmatch(r"(?i)|nan|inf(inity)?|n/a|[#\[{].*|-?[\d.,]+(e[-+]?\d+)?", label) and not _is_count(
            label
        ):
            raise FlowsError(f"{where}: the label of {name} is {label[:40]!r}, not one class")
        usual = spellings.setdefault(label.lower().strip(".") if len(label) > 1 else label, label)
        if usual != label:  # but the letters a and A may be two classes
            raise FlowsError(f"{where}: the label {label} is spelt {usual} in an earlier row")
        if labels.setdefault(found[0], label) != label:
            raise FlowsError(
                f"{where}: {name} has the label {label}, but {labels[found[0]]} in an earlier row"
            )
    return labels
