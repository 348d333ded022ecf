"""TFRecords of Glow and of TensorFlow Datasets, read without TensorFlow.

A record is: length (uint64), its checksum, a serialised `tf.train.Example`, its checksum.
"""

import functools
import itertools
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from flows.data.limits import MAX_IMAGE_BYTES
from flows.data.provenance import CHRABASZCZ, UNKNOWN, VAN_DEN_OORD
from flows.errors import FlowsError
from flows.ingest.sources.entry import Entry, Piece, Request, read_exactly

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
        elif (image := _image(record, request.options.array_key)) is not None:
            yield Piece(label, image, version)
        elif number == 0:
            return  # records of something else
        else:
            yield Piece(label, "holds no image", version)


def _image(record: bytes, key: str | None) -> bytes | np.ndarray | str | None:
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
