"""Which images to take, when a source holds several splits or a benchmark set at several sizes."""

import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path

from flows.data.options import Size, show_shape
from flows.data.splits import SPLIT_OF, STANDS_FOR
from flows.data.tables import column_name, read_lines, whole_number
from flows.errors import FlowsError, file_errors
from flows.ingest import names
from flows.ingest.names import Subset

log = logging.getLogger("flows")

_SPLIT_LIST = "list_eval_partition."  # CelebA's table of the split of each image
_LISTED_SPLITS: dict[int | None, str] = {0: "train", 1: "valid", 2: "test"}


class Selection:
    """Sources are read once, so `wants` rules out what it can early, and the rest is decided at the end."""

    def __init__(
        self,
        sources: Sequence[Path],
        split: str | None,
        size: Size | None,
        every_split: bool,
        is_published: bool,
    ):
        """A published set is never resized, and its count shows whether the split is right."""
        self._split, self._size, self._every_split, self._may_resize = (
            split,
            size,
            every_split,
            not is_published,
        )
        named = {split} if is_published else set(map(names.split_of_source, sources))
        named -= {"test"} if every_split and len(named) == 1 else set()  # test_photos/ is as likely a trial
        self.split_of_sources = named.pop() if len(named) == 1 else None  # if their own names tell
        self._needs_splits = every_split or split in STANDS_FOR
        self._listed = _find_split_list(sources) if self._needs_splits else {}
        self._splits: dict[str | None, str] = {}  # each with a file that shows it
        self._sizes: dict[Size | None, str] = {}

    def subset_of_image(self, name: str) -> Subset:
        folder, _, basename = name.rpartition("/")
        subset = names.subset_of_folder(folder)
        if self._listed:
            return subset._replace(split=self._listed.get(names.stem(basename), subset.split))
        return subset

    def is_split_list(self, location: str) -> bool:
        is_list = location.rpartition("/")[2].lower().startswith(_SPLIT_LIST)
        if is_list and self._needs_splits and not self._listed:
            raise FlowsError(f"{location} is needed before the images: give it, unpacked, as a source too")
        return is_list

    def wants(self, subset: Subset, location: str) -> bool:
        self._splits.setdefault(subset.split, location)
        other = self._splits.get("valid") or self._splits.get("test")
        if self._split is None and not self._every_split and other and "train" in self._splits:
            raise FlowsError(
                f"the source holds both splits ({self._splits['train']}, {other}): give a folder as --out to "
                "write each, or pass --split train or --split valid, or --split all to join them"
            )
        stand_ins = STANDS_FOR.get(self._split or "", ())
        best = next((split for split in stand_ins if split in self._splits), None)
        if stand_ins and self.split_of_sources not in stand_ins and subset.split not in (None, best):
            return False
        self._sizes.setdefault(subset.size, location)
        if self._size and subset.size not in (None, self._size):
            return self._may_resize and self._size not in self._sizes
        return True

    def split_of(self, subset: Subset) -> str | None:
        """The split of these images, now that all names have been seen."""
        marked = set(filter(None, self._splits))
        if None not in self._splits or len(marked) > 1 or subset.split in ("valid", "test"):
            return subset.split
        # One folder called train among unmarked ones is a class, like car and boat. Images beside a
        # validation or test folder are the training images.
        return self.split_of_sources or ("train" if marked - {"train"} else None)

    def chosen_splits(self) -> set[str | None]:
        """Those of the results of `split_of` that belong in the output."""
        found = {self.split_of(Subset(split)): example for split, example in self._splits.items()}
        if not self._needs_splits or not found or (self._every_split and len(found) == 1):
            return set(found)
        if None in found and len(found) > 1:
            log.warning("leaving out files that name no split, such as %s", found.pop(None))
        if self._every_split:
            return set(found)
        if split := next((split for split in STANDS_FOR[str(self._split)] if split in found), None):
            return {split}
        split, example = next(iter(found.items()))
        if split is None:
            raise FlowsError(
                f"--split {self._split} cannot be honoured: nothing marks {names.printable(example)} as part "
                "of that split. Drop --split, and give a folder as --out to set a validation split aside"
            )
        raise FlowsError(
            f"the source has no {self._split} split, only {split} ({example}): "
            "add the right files, or drop --split to take these"
        )

    def chosen_sizes(self) -> set[Size | None]:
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


def _find_split_list(sources: Sequence[Path]) -> dict[str, str]:
    """The split of each image by its stem, from CelebA's list: a source, or in or beside one."""
    lists: list[Path | zipfile.Path] = [*sources]
    for source in sources:
        if source.suffix.lower() == ".zip" and zipfile.is_zipfile(source):
            with zipfile.ZipFile(source) as archive:
                lists += [zipfile.Path(source, name) for name in archive.namelist() if _SPLIT_LIST in name]
    for folder in dict.fromkeys(place for source in sources for place in (source, source.parent)):
        lists += sorted([*folder.glob(f"{_SPLIT_LIST}*"), *folder.glob(f"Eval/{_SPLIT_LIST}*")])
    path = next((path for path in lists if path.name.lower().startswith(_SPLIT_LIST)), None)
    return _read_split_list(path) if path else {}


def _read_split_list(path: Path | zipfile.Path) -> dict[str, str]:
    listed: dict[str, str] = {}
    column = None
    with file_errors("read", path), path.open("rb") as file:
        for number, cells in read_lines(file, path):
            image = next((cell for cell in cells if names.claims_image(cell.lower())), None)
            if image is None and not listed:  # the header, or a title
                headings = enumerate(map(column_name, cells))
                column = next((at for at, heading in headings if heading in ("partition", "split")), None)
                continue
            values = [cell for cell in cells if cell != image] if column is None else cells[column:]
            split = (
                _LISTED_SPLITS.get(whole_number(values[0]), SPLIT_OF.get(values[0].lower()))
                if values
                else None
            )
            if image is None or split is None:
                raise FlowsError(
                    f"{path}, row {number}: expected an image's file name and its split (0, 1 or 2), but "
                    f"found {', '.join(cells)[:80]!r}"
                )
            listed[names.stem(image.rpartition("/")[2])] = split
    if not listed:
        raise FlowsError(f"{path} has no row with an image's file name and its split: fetch it again")
    return listed
