"""Which parts of a source to take, when it holds several splits or the same images at several sizes."""

import logging
from collections.abc import Collection

from flows.data.options import Size, show_shape
from flows.data.splits import STANDS_FOR
from flows.errors import FlowsError
from flows.ingest.names import Part

log = logging.getLogger("flows")


class Selection:
    """Sources are read once, so `wants` rules out what it can early, and `chosen` decides at the end."""

    def __init__(self, split: str | None, size: Size | None, may_resize: bool):
        self._split, self._size, self._may_resize = split, size, may_resize
        self._splits: dict[str | None, str] = {}  # each with a file that shows it
        self._sizes: dict[Size | None, str] = {}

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
        if self._split not in STANDS_FOR or not any(self._splits):
            return set(self._splits)
        found = self._found_split()
        if found is None:
            name, label = next(item for item in self._splits.items() if item[0])
            raise FlowsError(
                f"the source has no {self._split} split, only {name} ({label}): "
                "add the right files, or drop --split to take these"
            )
        if not self._has_both_splits():  # so the name may be chance: a class of trains among cars and boats
            return {found, None}
        if None in self._splits:
            log.warning("leaving out files that name no split, such as %s", self._splits[None])
        return {found}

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
