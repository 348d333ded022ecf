"""What a file's name says: its place in the order, its split, and what kind of file it is."""

import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from flows.data.options import Size
from flows.data.splits import SPLIT_OF, WORDS

_SPLIT_IN_FILE_NAME = re.compile(rf"(?<![a-z])({WORDS})(?![a-z])")
_SPLIT_AS_FOLDER = re.compile(rf"({WORDS})[-_\dx]*")  # train2017 and valid_32x32, but not test_tube
_FILLER = "[abc]|set|data|images?|imgs?|split|hr|lr"
_SPLIT_IN_FOLDER = re.compile(
    rf"(?:.*[-_ ])?({WORDS})(?:[-_ \dx]|{_FILLER}){{0,12}}"
)  # trainA, DIV2K_valid_HR
_ARCHIVE = re.compile(r".*(\.(zip|tar|tgz|tbz2|txz)|lmdb)")
# The names under which benchmark sets keep the same images at several sizes.
_SIZE = re.compile(
    rf"(?:{WORDS})_(\d+)x(\d+)|/(\d+)x(\d+)/\d+\.\d+\.\d+/|imagenet(8|16|32|64)(?!\d)|-r(0\d|1[0-2])-s-"
)
_HIDDEN = re.compile(r"(^|/)(\.[^./]|__MACOSX(/|$)|@eaDir(/|$))")
_LABELS = re.compile(r"(?<![a-z])(labels?|meta|metadata|annotations?)(?![a-z])")
_IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|gif|bmp|tiff?|webp|avif|p[bgpn]m|jp2|hei[cf]|jxl)$")
_DATA_NAME = re.compile(
    r"\.(np[yz]|tar|tgz|zip|gz|bz2|xz|zst|7z|rar|parquet|tfrecords?(-\d+-of-\d+)?)$"
    r"|(data_batch_\d+|test_batch|val_data)(\.bin)?$|idx3-ubyte$"
)
_RAW_SUFFIX = re.compile(r"\.(dng|cr[2w3]|nef|nrw|arw|sr[2fw]|orf|rw2|raf|pef|3fr|iiq|erf|kdc|dcr|mos|x3f)$")
_DIGITS = re.compile("[0-9]+")
_SHARD = re.compile(
    rf"(.*[-_. ])?(shard|part|chunk|batch|fold|vol|images?|imgs?|{WORDS})[-_. ]?\d+(\.\w+)*"
    r"|.*\d-of-\d.*"
)


class Subset(NamedTuple):
    """The split and the stated size of a file's images, as far as names tell."""

    split: str | None = None  # "train", "valid" or "test"
    size: Size | None = None


def natural_key(name: str) -> bytes:
    """Sorts folder by folder, ignoring letter case, with 9 before 10; the same on every system."""
    text = unicodedata.normalize("NFC", name).replace("/", "\1")
    return f"{_DIGITS.sub(_by_value, text.casefold())}\0{text}".encode("utf-8", "surrogatepass")


def _by_value(match: re.Match[str]) -> str:
    digits = match[0].lstrip("0")
    return f"0{chr(len(digits) + 1)}{digits}"


def normalized(name: str) -> str:
    return unicodedata.normalize("NFKC", name).lower()


def stem(basename: str) -> str:
    """What identifies an image in a table: its name without extension, letter case or leading zeros."""
    text = _IMAGE_SUFFIX.sub("", normalized(basename)).removesuffix(".npy")
    return text.lstrip("0") or text[:1] if text.isdigit() else text


def shards(folders: Collection[str]) -> set[str]:
    """Those names of folders and archives that only count the portions of a set: shard-7.tar, part2, and
    any series that is numbered from 000 (archives) or 0000 (folders)."""
    first = re.compile(r"(?<!\d)(0{4,}$|0{3,}\.(tar|tgz|zip))")
    series = {without_numbers(name) for name in folders if first.search(name)}
    return {name for name in folders if without_numbers(name) in series or _SHARD.fullmatch(name.lower())}


def without_numbers(name: str) -> str:
    return _DIGITS.sub("0", name)


def without_compression(name: str) -> str:
    return re.sub(r"(?i)\.(gz|bz2|xz)$", "", name)


def is_hidden(name: str) -> bool:
    return _HIDDEN.search(name) is not None


def is_labels(basename: str) -> bool:
    return _LABELS.search(basename) is not None and not re.search("image|img", basename)


def is_spreadsheet(basename: str) -> bool:
    return basename.endswith((".xlsx", ".xls", ".ods"))


def claims_image(basename: str) -> bool:
    return _IMAGE_SUFFIX.search(basename) is not None


def claims_data(basename: str) -> bool:
    return _DATA_NAME.search(basename) is not None


def is_raw(basename: str) -> bool:
    """A camera's RAW file. Most are TIFFs whose first image is a small preview."""
    return _RAW_SUFFIX.search(basename) is not None


def is_whole_split(basename: str) -> bool:
    """x_train.npy and train_32x32.npy, but not train_0001.npy."""
    return bool(split_of_file(basename)) and not re.search(r"(?<![x\d])\d+\.\w+$", basename)


def label_files(basename: str) -> list[str]:
    """The names that the file of labels of an idx or .npy file may have."""
    basename = without_compression(basename.lower())
    by_word = re.sub("images?|imgs?|data", "labels", basename).replace("idx3", "idx1")
    by_letter = re.sub("(?<![a-z0-9])x(?![a-z0-9])", "y", basename)
    return [
        name for name in (basename.replace(".npy", ".labels.npy"), by_word, by_letter) if name != basename
    ]


def split_of_source(path: Path) -> str | None:
    """The split that a source's own name speaks of, or that of a file's folder."""
    path = Path(os.path.abspath(path))
    splits = {SPLIT_OF[word] for word in _SPLIT_IN_FILE_NAME.findall(path.name.lower())}
    if path.is_dir():
        return splits.pop() if len(splits) == 1 else subset_of_folder(path.name).split
    return None if len(splits) > 1 else subset_of_file(f"{path.parent.name}/{path.name}").split


def split_of_file(basename: str) -> str | None:
    words = _SPLIT_IN_FILE_NAME.findall(basename)
    return SPLIT_OF[words[-1]] if words else "train" if basename.startswith("data_batch_") else None


@functools.lru_cache(maxsize=256)
def subset_of_folder(folder: str) -> Subset:
    """The outermost folder or archive that names a split decides: val/train/ holds pictures of trains."""
    folders = folder.lower().split("/")
    splits = itertools.chain(map(_split_of_folder, folders), map(_split_in_folder, folders))
    return Subset(next(filter(None, splits), None), _stated_size(folder.lower() + "/"))


def subset_of_file(name: str) -> Subset:
    """For a file of many images, whose own name counts first."""
    folder, _, basename = name.lower().rpartition("/")
    return Subset(split_of_file(basename) or subset_of_folder(folder).split, _stated_size(name.lower()))


def _split_of_folder(name: str) -> str | None:
    if match := _SPLIT_AS_FOLDER.fullmatch(name):
        return SPLIT_OF[match[1]]
    return split_of_file(name) if _ARCHIVE.fullmatch(name) else None


def _split_in_folder(name: str) -> str | None:
    match = _SPLIT_IN_FOLDER.fullmatch(name)
    return SPLIT_OF[match[1]] if match and len(_SPLIT_IN_FILE_NAME.findall(name)) <= 1 else None


def _stated_size(name: str) -> Size | None:
    matches = _SIZE.findall(name)
    if not matches:
        return None
    *sides, log2_side = matches[-1]
    numbers = [2 ** int(log2_side)] if log2_side else [int(side) for side in sides if side]
    return numbers[0], numbers[-1]


def printable(name: str) -> str:
    """`name` with undecodable bytes and terminal controls escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
