"""Files of one record per image: MNIST's idx, CIFAR's binary version, TFRecords and parquet."""

import functools
import itertools
import math
import os
import re
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from flows.data.options import MAX_IMAGE_BYTES, MAX_PIXELS
from flows.data.provenance import CHRABASZCZ, UNKNOWN, VAN_DEN_OORD
from flows.errors import FlowsError, unknown
from flows.ingest.entry import Entry, Piece, Request, read_exactly, rows_per_block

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
        yield Piece(entry.label, np.frombuffer(data, np.uint8).reshape(-1, height, width, 1))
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
        planes = np.frombuffer(data, np.uint8).reshape(-1, record_bytes)[:, len(classes) :]
        yield Piece(entry.label, planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))


# As much of tf.train.Example as images need.
_SCHEMA = """
name: "example.proto"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features" field { name: "items" number: 1 label: LABEL_REPEATED type_name: "Item" } }
message_type { name: "Item"
    field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Feature"
    field { name: "strings" number: 1 type_name: "Strings" }
    field { name: "ints" number: 3 type_name: "Ints" } }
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
    stream = entry.stream()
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
            yield Piece(label, "is damaged (it fails its checksum)", version)
        elif (image := _example_image(record, request.options.array_key)) is not None:
            yield Piece(label, image, version)
        elif number == 0:
            return  # records of something else
        else:
            yield Piece(label, "holds no image", version)


def _example_image(record: bytes, key: str | None) -> bytes | np.ndarray | str | None:
    try:
        features = {item.key: item.value for item in _example_type().FromString(record).features.items}
    except message.DecodeError:
        return None
    strings = {name: feature.strings.value[0] for name, feature in features.items() if feature.strings.value}
    if key is None and "data" in strings and "shape" in features:
        shape = tuple(features["shape"].ints.value)
        if (
            len(shape) != 3
            or min(shape) < 1
            or shape[2] not in (1, 3)
            or math.prod(shape) != len(strings["data"])
        ):
            return f"has shape {shape} and {len(strings['data']):,} bytes, so is not uint8 [H, W, 1 or 3]"
        return np.frombuffer(strings["data"], np.uint8).reshape(1, *shape)
    return strings.get(key) if key else strings.get("image", strings.get("image/encoded"))


PARQUET_MAGIC = b"PAR1"


def read_parquet(entry: Entry, request: Request) -> Iterator[Piece]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise FlowsError(f"{entry.label} is parquet, which needs: pip install 'flowbits[parquet]'") from error

    with entry.on_disk(request.scratch) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            structs = [field for field in table.schema_arrow if pyarrow.types.is_struct(field.type)]
            columns = [field.name for field in structs if field.type.get_field_index("bytes") >= 0]
            if columns:
                yield from _parquet_images(
                    table, _choose_column(columns, request.options.array_key, entry.label), entry
                )
        except pyarrow.ArrowException as error:
            raise ValueError(str(error).partition("\n")[0]) from error


def _choose_column(columns: list[str], wanted: str | None, label: str) -> str:
    if wanted is None and len(columns) > 1:
        raise FlowsError(
            f"{label} has several image columns ({', '.join(columns)}): pick one with --array-key"
        )
    if wanted is not None and wanted not in columns:
        raise FlowsError(f"{label}: {unknown('--array-key', wanted, columns)}")
    return wanted or columns[0]


def _parquet_images(table: Any, column: str, entry: Entry) -> Iterator[Piece]:
    row = 0
    for group in range(table.num_row_groups):
        entry.budget.spend(table.metadata.row_group(group).total_byte_size)
        for batch in table.iter_batches(64, row_groups=[group], columns=[column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                data = cell and cell["bytes"]
                yield Piece(
                    f"{entry.label}, row {row}", data if isinstance(data, bytes) else "holds no image"
                )
                row += 1
