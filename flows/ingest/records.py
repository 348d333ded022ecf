"""Files of one record per image: MNIST's idx, CIFAR's binary version, TFRecords, parquet, LMDB."""

import contextlib
import functools
import itertools
import json
import math
import os
import re
import struct
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from flows.data.labels import LABEL_KEYS, checked_labels
from flows.data.options import MAX_CHANNELS, MAX_IMAGE_BYTES, MAX_PIXELS
from flows.data.provenance import CHRABASZCZ, UNKNOWN, VAN_DEN_OORD
from flows.data.splits import SPLIT_OF, WORDS
from flows.errors import FlowsError, unknown
from flows.ingest.decode import image_format
from flows.ingest.entry import About, Entry, Piece, Request, read_exactly, rows_per_block
from flows.ingest.picture import BrokenImage, Picture, import_extra

IDX_MAGIC = b"\0\0\x08\x03"  # unsigned bytes in three dimensions
_CIFAR_PIXELS = 3 * 32 * 32
_CIFAR_CLASSES = ((10,), (20, 100))  # a record starts with one label in CIFAR-10, and two in CIFAR-100


def read_idx(entry: Entry, request: Request) -> Iterator[Piece]:
    stream = entry.stream()
    count, height, width = struct.unpack(">4xIII", read_exactly(stream, 16))
    if not 0 < height * width <= MAX_PIXELS:
        raise FlowsError(f"{entry.label} claims {height}x{width} images; the limit is {MAX_PIXELS:,} pixels")
    step = rows_per_block(height * width)
    for start in range(0, count, step):
        data = read_exactly(stream, min(step, count - start) * height * width)
        images = np.frombuffer(data, np.uint8).reshape(-1, height, width, 1)
        yield Piece(entry.label, Picture(images), About(has_label_file=True))
    if stream.read(1):
        raise ValueError("it is longer than its header says")


def _labels_fit(data: bytes, classes: tuple[int, ...]) -> bool:
    step = len(classes) + _CIFAR_PIXELS
    return all(max(data[at::step], default=count) < count for at, count in enumerate(classes))


def cifar_classes(entry: Entry) -> tuple[int, ...] | None:
    """There is no header: a CIFAR file is a whole number of records that each start with possible labels."""
    named = entry.basename.endswith(".bin")
    if not named and not (entry.size and entry.head.strip(b"\0") and (entry.given or entry.rest)):
        return None
    for classes in _CIFAR_CLASSES:
        if (entry.size or 0) % (len(classes) + _CIFAR_PIXELS) == 0 and _labels_fit(entry.head, classes):
            return classes if len(entry.head) > _CIFAR_PIXELS else None
    return None


def read_cifar(entry: Entry, request: Request) -> Iterator[Piece]:
    classes, stream = cifar_classes(entry) or (), entry.stream()
    record_bytes = len(classes) + _CIFAR_PIXELS
    while data := stream.read(rows_per_block(record_bytes) * record_bytes):
        if len(data) % record_bytes or not _labels_fit(data, classes):
            raise ValueError("it is not made of whole CIFAR records")
        rows = np.frombuffer(data, np.uint8).reshape(-1, record_bytes)
        images = rows[:, len(classes) :].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        yield Piece(entry.label, Picture(images), labels=rows[:, len(classes) - 1].astype(np.int64))


# As much of tf.train.Example as images need.
_SCHEMA = """
name: "example.proto"
message_type { name: "Example" field { name: "features" number: 1 type: TYPE_MESSAGE type_name: "Features" } }
message_type { name: "Features"
    field { name: "items" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "Item" } }
message_type { name: "Item"
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: "Feature" } }
message_type { name: "Feature"
    field { name: "strings" number: 1 type: TYPE_MESSAGE type_name: "Strings" }
    field { name: "ints" number: 3 type: TYPE_MESSAGE type_name: "Ints" } }
message_type { name: "Strings" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
"""
# TensorFlow Datasets puts the set's name in each file's; Glow's files have it only in their folder's.
_VERSIONS = {
    r"downsampled_imagenet-[^/]*$|imagenet[-_]oord[^/]*/([^/]+/)?[^/]+$": VAN_DEN_OORD,
    r"imagenet_resized-[^/]*$": CHRABASZCZ,
}


@functools.cache
def _example_type() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def is_tfrecord(head: bytes) -> bool:
    return head[8:12] == _checksum(head[:8])


def read_tfrecords(entry: Entry, request: Request) -> Iterator[Piece]:
    """A record is: length (uint64), its checksum, a serialised `tf.train.Example`, its checksum."""
    path = os.path.abspath(entry.label).lower()
    version = next((version for name, version in _VERSIONS.items() if re.search(name, path)), UNKNOWN)
    stream, about = entry.stream(), About(version)
    for number in itertools.count():
        if not (header := stream.read(12)):
            return
        label, size = f"{entry.label}, record {number}", int.from_bytes(header[:8], "little")
        if not is_tfrecord(header):
            raise ValueError(f"record {number} has a bad header")
        if size > MAX_IMAGE_BYTES:
            raise FlowsError(f"{label} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        record = read_exactly(stream, size)
        if read_exactly(stream, 4) != _checksum(record):
            yield Piece(label, BrokenImage("is damaged (it fails its checksum)"), about)
            continue
        features = _features(record)
        if (image := _example_image(features, label, request)) is not None:
            key = _label_column([key for key, feature in features.items() if feature.ints.value])
            values = features[key].ints.value if key and request.options.labels else None
            yield Piece(label, image, about, None if values is None else checked_labels(values, 1, label))
        elif number == 0:
            return  # records of something else
        else:
            yield Piece(label, BrokenImage("holds no image"), about)


def _features(record: bytes) -> dict[str, Any]:
    try:
        return {item.key: item.value for item in _example_type().FromString(record).features.items}
    except message.DecodeError:
        return {}


def _label_column(keys: list[str]) -> str | None:
    return next((key for key in LABEL_KEYS if key in keys), None)


def _example_image(
    features: dict[str, Any], label: str, request: Request
) -> bytes | Picture | BrokenImage | None:
    key, layout = request.options.array_key, request.options.layout
    strings = {name: feature.strings.value[0] for name, feature in features.items() if feature.strings.value}
    if key not in (None, "data") or "data" not in strings or "shape" not in features:
        return strings.get(key) if key else strings.get("image", strings.get("image/encoded"))
    shape, data = tuple(features["shape"].ints.value), strings["data"]
    if len(shape) not in (2, 3) or min(shape) < 1 or math.prod(shape) != len(data):
        return BrokenImage(f"has shape {shape} and {len(data):,} bytes, so is not a uint8 image")
    image = np.frombuffer(data, np.uint8).reshape(shape)
    if image.ndim == 2:
        return Picture(image[None, ..., None])
    # Glow stores channels last; FFHQ and CelebA-HQ, first.
    layout = layout or ("nhwc" if shape[2] in (1, 3) else "nchw" if shape[0] in (1, 3) else None)
    image = image.transpose(1, 2, 0) if layout == "nchw" else image
    if layout not in ("nhwc", "nchw") or image.shape[2] > MAX_CHANNELS:
        raise FlowsError(f"{label} has shape {shape}: say where its channels are, with --layout nhwc or nchw")
    return Picture(image[None])


PARQUET_MAGIC = b"PAR1"


def read_parquet(entry: Entry, request: Request) -> Iterator[Piece]:
    """Hugging Face's form: one column holds structs whose `bytes` are an encoded image."""
    arrow, parquet = (
        import_extra(name, "parquet", f"{entry.label}, a parquet file,")
        for name in ("pyarrow", "pyarrow.parquet")
    )
    with entry.on_disk(request.scratch) as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            structs = [field for field in table.schema_arrow if arrow.types.is_struct(field.type)]
            columns = [field.name for field in structs if field.type.get_field_index("bytes") >= 0]
            if columns:
                column = _choose_column(columns, request.options.array_key, entry.label)
                labels = _label_column(table.schema_arrow.names) if request.options.labels else None
                yield from _parquet_images(table, column, labels, entry)
        except arrow.ArrowException as error:
            raise ValueError(str(error).partition("\n")[0]) from error


def _choose_column(columns: list[str], wanted: str | None, label: str) -> str:
    if wanted is None and len(columns) > 1:
        raise FlowsError(
            f"{label} has several image columns ({', '.join(columns)}): pick one with --array-key"
        )
    if wanted is not None and wanted not in columns:
        raise FlowsError(f"{label}: {unknown('--array-key', wanted, columns)}")
    return wanted or columns[0]


def _parquet_images(table: Any, column: str, labels: str | None, entry: Entry) -> Iterator[Piece]:
    about, numbers = About(), itertools.count()
    with contextlib.suppress(LookupError, TypeError, ValueError):
        features = json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        about = About(class_names=tuple(map(str, features[labels]["names"])))
    columns = [column, labels] if labels else [column]
    for group in range(table.num_row_groups):
        entry.budget.spend(table.metadata.row_group(group).total_byte_size)
        for batch in table.iter_batches(64, row_groups=[group], columns=columns, use_threads=False):
            for row in batch.to_pylist():
                label, data = f"{entry.label}, row {next(numbers)}", row[column] and row[column]["bytes"]
                own = row.get(labels)
                if labels and not isinstance(own, str):
                    own = checked_labels([own], 1, label)
                yield Piece(
                    label, data if isinstance(data, bytes) else BrokenImage("holds no image"), about, own
                )


_LMDB_BYTES = 32 << 20


def is_lmdb(entry: Entry) -> bool:
    return entry.head[16:20] == b"\xde\xc0\xef\xbe"


def read_lmdb(entry: Entry, request: Request) -> Iterator[Piece]:
    """LSUN's form: each value is an encoded image, and the folder is named for its class."""
    lmdb = import_extra("lmdb", "lmdb", f"{entry.label}, an LMDB database,")
    folder = os.path.basename(os.path.dirname(os.path.abspath(entry.label)))
    named = re.fullmatch(rf"(.+)_({WORDS})_lmdb", folder)
    about = About(split=SPLIT_OF[named[2]] if named else None)
    with entry.on_disk(request.scratch) as file:
        try:
            values = _lmdb_values(lmdb, file)
            first = list(itertools.islice(values, 16))
            if any(image_format(value) for _, value in first):
                for key, value in itertools.chain(first, values):
                    label = f"{entry.label}, key {key[:80].decode('latin-1')}"
                    yield Piece(label, value, about, named[1] if named else None)
        except lmdb.Error as error:
            raise ValueError(error) from error


def _lmdb_values(lmdb: Any, file: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """All but the notes, such as a count. It is opened anew every so often, to let go of the pages read."""
    start, is_done = b"", False
    while not is_done:
        with lmdb.open(f"/dev/fd/{file.fileno()}", subdir=False, readonly=True, lock=False) as database:
            if (database.info()["last_pgno"] + 1) * database.stat()["psize"] > os.fstat(
                file.fileno()
            ).st_size:
                raise EOFError("pages are missing")  # reading one would be SIGBUS
            with database.begin() as transaction:
                cursor, left, is_done = transaction.cursor(), _LMDB_BYTES, True
                for key, value in cursor if cursor.set_range(start) else ():
                    if left < 0:
                        start, is_done = key, False
                        break
                    left -= len(value)
                    if image_format(value) or not (key.startswith(b"__") or 0 < len(value) < 32):
                        yield key, value
