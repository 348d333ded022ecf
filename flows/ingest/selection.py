"""Which parts of a source to take, when it holds several splits or the same images at several sizes."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from flows.data.options import Size, show_shape
from flows.data.splits import STANDS_FOR
from flows.errors import FlowsError, file_errors
from flows.ingest import names
from flows.ingest.names import Part

log = logging.getLogger("flows")


class Selection:
    """Sources are read once, so `wants` rules out what it can early, and `chosen` decides at the end."""

    def __init__(self, sources: Sequence[Path], split: str | None, size: Size | None, is_published: bool):
        """A published set is never resized, and its count shows whether the split is right."""
        self._split, self._size, self._may_resize = split, size, not is_published
        self._named = {split} if is_published else set(map(names.split_of_source, sources))
        self._listed = _partition_list(sources) if split in STANDS_FOR else {}
        self._splits: dict[str | None, str] = {}  # each with a file that shows it
        self._sizes: dict[Size | None, str] = {}

    def part_of_image(self, name: str) -> Part:
        folder, _, basename = name.rpartition("/")
        part = names.part_of_folder(folder)
        if self._listed:
            return part._replace(split=self._listed.get(basename.rpartition(".")[0], part.split))
        return part

    @property
    def reference(self) -> str | None:
        """The split whose class folders number the classes, if the source has several."""
        splits = [split for split in STANDS_FOR if split in self._splits]
        return splits[0] if len(splits) > 1 else None

    def wants(self, part: Part, label: str) -> bool:
        self._splits.setdefault(part.split, label)
        if self._split is None and self._has_both_splits():
            other = self._splits.get("valid") or self._splits["test"]
            raise FlowsError(
                f"the source holds both splits ({self._splits['train']}, {other}): "
                "pass --split train or --split valid, or --split all to join them"
            )
        if part.split and self._split in STANDS_FOR and part.split != self._found_split():
            return False
        self._sizes.setdefault(part.size, label)
        if self._size and part.size not in (None, self._size):
            return self._may_resize and self._size not in self._sizes
        return True

    def chosen(self, parts: Collection[Part]) -> list[Part]:
        """Those of the parts that were read which belong in the output."""
        splits, sizes = self._chosen_splits(), self._chosen_sizes()
        return [part for part in parts if part.split in splits and part.size in sizes]

    def _found_split(self) -> str | None:
        """The best name for the wanted split among those seen so far."""
        return next((split for split in STANDS_FOR[str(self._split)] if split in self._splits), None)

    def _has_both_splits(self) -> bool:
        return "train" in self._splits and ("valid" in self._splits or "test" in self._splits)

    def _chosen_splits(self) -> set[str | None]:
        if self._split not in STANDS_FOR or not self._splits:
            return set(self._splits)
        found, marked = self._found_split(), [split for split in self._splits if split]
        if marked and found is None:
            raise FlowsError(
                f"the source has no {self._split} split, only {marked[0]} ({self._splits[marked[0]]}): "
                "add the right files, or drop --split to take these"
            )
        if None not in self._splits:
            return {found}
        if len(marked) > 1:
            log.warning("leaving out files that name no split, such as %s", self._splits[None])
            return {found}
        if self._named <= set(STANDS_FOR[self._split]):  # the sources' own names say that they are this split
            return {found, None}
        # One such name among others may be chance: a class of trains among cars and boats.
        raise FlowsError(
            f"--split {self._split} cannot be honoured: nothing marks {names.printable(self._splits[None])} "
            "as part of that split. Give the files of the split as the sources and drop --split, or make a "
            "validation file with --set-aside"
        )

    def _chosen_sizes(self) -> set[Size | None]:
        stated = sorted(size for size in self._sizes if size)
        if self._size in stated:
            if len(stated) > 1:
                log.info("taking the %s files, and leaving out the other sizes", show_shape(self._size or ()))
            return {self._size, None}
        if len(stated) > 1 or (stated and not self._may_resize):
            raise FlowsError(
                f"the source holds the set at {' and '.join(map(show_shape, stated))} "
                f"({self._sizes[stated[0]]}): pass such a --size, or give the files of one size only"
            )
        return set(self._sizes)


def _partition_list(sources: Sequence[Path]) -> dict[str, str]:
    """The split of each image by its stem, from CelebA's list: a source, or in or beside one."""
    pattern = "list_eval_partition.[tc][xs][tv]"
    lists = [source for source in sources if source.match(pattern)]
    for folder in dict.fromkeys(place for source in sources for place in (source, source.parent)):
        lists = lists or sorted([*folder.glob(pattern), *folder.glob(f"Eval/{pattern}")])
    if not lists:
        return {}
    with file_errors("read", lists[0]):
        text = lists[0].read_text("utf-8-sig", "replace")
    rows = re.findall(r"(?m)^\"?([^\n\",]+)\.\w+\"?[ \t,]+([012])\s*$", text)
    return {stem: ("train", "valid", "test")[int(number)] for stem, number in rows}
