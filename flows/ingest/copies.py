"""Finding images that a source holds twice: as a nested copy, packed and unpacked, or at several sizes.

A copy is a whole folder, or a whole file of images, that repeats another of the same split in both names
and pixels. Single duplicates are part of a data set, and stay.
"""

import collections
import itertools
import logging
import os
from collections.abc import Iterator

import cv2
import numpy as np

from flows.data.options import Shape
from flows.ingest.entry import Origin
from flows.ingest.names import printable
from flows.ingest.staging import Staging, positions_by

log = logging.getLogger("flows")

_SAMPLE = 8  # images by which two folders of different sizes are compared
_SAME_PICTURES = 0.95  # the least correlation of their thumbnails


def find_copies(staging: Staging, rows: np.ndarray, shape: Shape, has_classes: bool) -> np.ndarray:
    """For each row, whether it is part of a copy. With `has_classes`, two class folders are never copies."""
    origins, read = list(staging.origins), np.flatnonzero(rows["start"] >= 0)
    is_copy, first = np.zeros(len(rows), bool), None
    for in_split in positions_by(staging.of_origins(rows[read], lambda o: str(o.subset))).values():
        split_rows = rows[read[in_split]]
        members = positions_by(split_rows["origin"])

        def preference(origin: int, own: np.ndarray) -> tuple:
            """The most complete first, then those of the wanted size, the largest, and the least nested."""
            is_resized, area = (own["size"] != shape[:2]).any(), own["size"].prod(1).mean()
            return -len(own), is_resized, -area, origins[origin].folders.count("/"), own["file"][0]

        ranked = dict(sorted(members.items(), key=lambda item: preference(item[0], split_rows[item[1]])))
        found = itertools.chain(
            *(find(staging, split_rows, ranked, shape) for find in (_identical, _resized))
        )
        for copy, original in found:
            if not (has_classes and _are_two_classes(origins[copy], origins[original])):
                is_copy[read[in_split[members[copy]]]] = True
                first = first or [printable(origins[number].location or ".") for number in (copy, original)]
    if first:
        log.info(
            "left out %s images that the source holds twice: %s repeats %s", f"{is_copy.sum():,}", *first
        )
    return is_copy


def _identical(
    staging: Staging, rows: np.ndarray, ranked: dict[int, np.ndarray], shape: Shape
) -> Iterator[tuple[int, int]]:
    """(copy, original) for each origin whose images are all in better ranked ones, by name and pixels."""
    stems, counts = np.unique(
        np.concatenate([np.unique(rows["stem"][p]) for p in ranked.values()]), return_counts=True
    )
    order = np.concatenate(list(ranked.values()))
    shared = rows[order[np.isin(rows["stem"][order], stems[counts > 1])]]  # only these need to be read
    _, first, group = np.unique(staging.hashes(shared, shape) ^ shared["stem"], True, True)
    first_seen_in = shared["origin"][first[group]]
    for origin, positions in positions_by(shared["origin"]).items():
        if len(positions) == len(ranked[origin]) and origin not in first_seen_in[positions]:
            yield origin, int(first_seen_in[positions[0]])


def _resized(
    staging: Staging, rows: np.ndarray, ranked: dict[int, np.ndarray], shape: Shape
) -> Iterator[tuple[int, int]]:
    """(copy, original) for each origin that has the names of a better ranked one, and shows the same
    pictures at another size."""
    alike = collections.defaultdict(list)
    for origin, positions in ranked.items():
        sample = rows[positions[:: -(-len(positions) // _SAMPLE)]]
        alike[len(positions), int(rows["stem"][positions].sum())].append((origin, sample))
    for group in alike.values():
        sizes = np.stack([sample["size"].ravel() for _, sample in group])
        if (sizes == sizes[0]).all():
            continue
        thumbnails = np.stack([_thumbnails(staging, sample, shape) for _, sample in group])
        for at in range(1, len(group)):
            for earlier in np.flatnonzero(thumbnails[:at] @ thumbnails[at] > _SAME_PICTURES):
                if (sizes[earlier] != sizes[at]).any():
                    yield group[at][0], group[earlier][0]


def _thumbnails(staging: Staging, rows: np.ndarray, shape: Shape) -> np.ndarray:
    """These images at 8x8 as one vector of length 1, so that a dot product is their mean correlation."""
    images = (image.mean(2, np.float32) for block in staging.blocks(rows, shape) for image in block)
    small = np.stack([cv2.resize(image, (8, 8), interpolation=cv2.INTER_AREA).ravel() for image in images])
    small -= small.mean(1, keepdims=True)
    vector = (small / (1 + np.linalg.norm(small, axis=1, keepdims=True))).ravel()
    return vector / max(1e-6, float(np.linalg.norm(vector)))


def _are_two_classes(one: Origin, other: Origin) -> bool:
    """cat/ and dog/ side by side, but not cat/ and "cat copy/" or cat.zip."""
    (parent, name), (other_parent, other_name) = os.path.split(one.folders), os.path.split(other.folders)
    return one.is_folder and parent == other_parent and name not in other_name and other_name not in name
