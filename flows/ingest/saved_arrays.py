"""Arrays saved from Python: .npy, .npz and pickles, among them CIFAR's and Chrabaszcz's batches."""

import dataclasses
import logging
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from flows.data import arrays
from flows.data.arrays import Header
from flows.data.options import PixelOptions
from flows.data.provenance import CHRABASZCZ, UNKNOWN, version_of
from flows.data.store import ImageSet
from flows.errors import FlowsError
from flows.ingest.entry import Entry, Piece, Request, rows_per_block
from flows.ingest.unpickle import ForeignObject, load_arrays

log = logging.getLogger("flows")

_CHRABASZCZ_NAME = re.compile(r"(train_data_batch_\d+|val_data)(\.\w+)?")
_BATCH_NAME = re.compile(r".*(data_batch_\d+|test_batch|val_data)(\.\w+)?")


def is_pickle(entry: Entry) -> bool:
    binary_or_text = rb"\x80[\x02-\x05]|\([dl]p\d+\n|[}\]]q[\0\1]|c[a-z_][\w.]*\n\w+\n(p\d+\n|q[\0\1]|\()"
    return re.match(binary_or_text, entry.head) is not None


def read_npy(entry: Entry, request: Request) -> Iterator[Piece]:
    with entry.on_disk(request.scratch) as file:
        header = arrays.read_header(file, entry.label)
        if entry.given or _holds_images(header, request):
            array = arrays.map_array(file, header, entry.label)
            yield from _blocks(array, entry.label, request.options, path=entry.path)


def read_npz(entry: Entry, request: Request) -> Iterator[Piece]:
    with entry.on_disk(request.scratch) as file, zipfile.ZipFile(file) as archive:
        headers = arrays.npz_headers(archive, entry.label)
        if key := _choose(headers, headers, entry, request):
            with arrays.at_member(file, archive, key, entry.budget, request.scratch) as member:
                array = arrays.map_array(member, arrays.read_header(member, entry.label), entry.label)
            yield from _named_blocks(array, key, headers, entry, request)
            if archive.getinfo(f"{key}.npy").compress_type == zipfile.ZIP_STORED:
                with archive.open(f"{key}.npy") as member:  # it was mapped, so its checksum is still unread
                    while member.read(1 << 20):
                        pass


def read_pickle(entry: Entry, request: Request) -> Iterator[Piece]:
    try:
        items = load_arrays(entry.stream(), request.scratch)
    except ForeignObject as error:
        problem = f"{entry.label} is a pickle that would run {str(error)[:80]!r}, so it is not loaded"
        if entry.given or _BATCH_NAME.fullmatch(entry.basename):
            raise FlowsError(
                f"{problem}: only arrays and plain values are; save the images as .npy"
            ) from None
        log.warning("%s", problem)
        return
    found = {key: array for key, array in items.items() if array is not None}
    headers = {key: Header(array.shape, False, array.dtype) for key, array in found.items()}
    if key := _choose(headers, items, entry, request):
        yield from _named_blocks(found[key], key, items, entry, request)


def _holds_images(header: Header, request: Request) -> bool:
    """Flat rows that merely lie among other files are more often labels or features."""
    return header.could_be_images and (len(header.shape) > 2 or request.options.layout is not None)


def _is_batch(keys: Collection[str]) -> bool:
    return "data" in keys and ("labels" in keys or "fine_labels" in keys)


def _choose(headers: dict[str, Header], keys: Collection[str], entry: Entry, request: Request) -> str | None:
    wanted = request.options.array_key
    if wanted is None and _is_batch(keys) and "data" in headers:
        return "data"
    if any(h.could_be_images if entry.given else _holds_images(h, request) for h in headers.values()):
        return arrays.choose_key(headers, entry.label, request.split, wanted)
    return None


def _named_blocks(
    array: np.ndarray, key: str, keys: Collection[str], entry: Entry, request: Request
) -> Iterator[Piece]:
    options, version = request.options, UNKNOWN
    if key == "data" and _is_batch(keys) and array.ndim == 2:  # planar rows, as CIFAR's and Chrabaszcz's are
        options = dataclasses.replace(options, layout=options.layout or "nchw")
        if array.dtype == np.uint8:
            options = dataclasses.replace(options, pixel_range=options.pixel_range or "8bit")
        is_cifar = "batch_label" in keys or "filenames" in keys
        if not is_cifar and ("mean" in keys or _CHRABASZCZ_NAME.fullmatch(entry.basename)):
            version = CHRABASZCZ
    return _blocks(array, entry.label, options, version)


def _blocks(
    array: np.ndarray, label: str, options: PixelOptions, version: str = UNKNOWN, path: Path | None = None
) -> Iterator[Piece]:
    images = ImageSet(array, options, path, name=label)
    if images.shape[2] not in (1, 3):
        raise FlowsError(f"{label} has {images.shape[2]} channels: save 1 (grey) or 3 (RGB)")
    if path:  # a file that was prepared before passes on its version
        version = version_of(images.identity())
    step = rows_per_block(array[0].nbytes)
    arrays.advise(array, "MADV_SEQUENTIAL")
    for start in range(0, len(images), step):
        arrays.advise(array, "MADV_DONTNEED")  # or every page that was read would count as our memory
        yield Piece(label, images.read(np.arange(start, min(start + step, len(images)))), version)
