"""Finding images that a source holds twice: as a nested copy, packed and unpacked, or at several sizes.

A copy is a whole folder, or a whole file of images, that repeats another of the same split in both names
and pixels. Single duplicates are part of a data set, and stay.
"""

import collections
import itertools
import logging
import math
import os
from collections.abc import Iterator

import cv2
import numpy as np

from flows.data.options import Shape
from flows.ingest.entry import Origin
from flows.ingest.names import Subset, printable
from flows.ingest.staging import Staging, positions_by

log = logging.getLogger("flows")

_MIN_SAMPLE, _MAX_SAMPLE = 3, 8  # images by which two folders of different sizes are compared
_TOLERANCE = 0.25  # by which thumbnails of the same pictures may differ, as a share of their contrast

Members = dict[int, np.ndarray]  # for each origin the positions of its rows; the origins to keep come first


def find_copies(staging: Staging, rows: np.ndarray, shape: Shape, has_classes: bool) -> np.ndarray:
    """For each row, whether it is part of a copy. With `has_classes`, two class folders are never copies."""
    origins, members = list(staging.origins), positions_by(rows["origin"])

    def preference(origin: int) -> tuple:
        """The most complete first, then those of the wanted size, the largest, and the least nested."""
        sizes = rows["size"][members[origin]]
        is_resized, depth = (sizes != shape[:2]).any(), origins[origin].folders.count("/")
        return -len(sizes), is_resized, -sizes.prod(1).mean(), depth, members[origin][0]

    subsets: dict[Subset, Members] = collections.defaultdict(dict)
    for origin in sorted(members, key=preference):
        if rows["start"][members[origin]].min() >= 0:
            subsets[origins[origin].subset][origin] = members[origin]
    is_copy, example = np.zeros(len(rows), bool), ""
    for subset, find in itertools.product(subsets.values(), (_identical, _resized)):
        for copy, original in find(staging, rows, subset, shape):
            if not (has_classes and _are_two_classes(origins[copy], origins[original])):
                is_copy[members[copy]] = True
                example = example or f"{origins[copy].location} repeats {origins[original].location}"
    if example:
        log.info(
            "left out %s images that the source holds twice: %s", f"{is_copy.sum():,}", printable(example)
        )
    return is_copy


def _identical(
    staging: Staging, rows: np.ndarray, members: Members, shape: Shape
) -> Iterator[tuple[int, int]]:
    """(copy, original) for each origin whose images are all in earlier ones, by name and pixels."""
    names_of_each = [np.unique(rows["stem"][positions]) for positions in members.values()]
    stems, counts = np.unique(np.concatenate(names_of_each), return_counts=True)
    order = np.concatenate(list(members.values()))
    shared = rows[order[np.isin(rows["stem"][order], stems[counts > 1])]]  # only these need to be read
    named_pixels = staging.hashes(shared, shape) ^ shared["stem"]
    _, first, group = np.unique(named_pixels, return_index=True, return_inverse=True)
    first_seen_in = shared["origin"][first[group]]
    for origin, positions in positions_by(shared["origin"]).items():
        if len(positions) == len(members[origin]) and origin not in first_seen_in[positions]:
            yield origin, int(first_seen_in[positions[0]])


def _resized(staging: Staging, rows: np.ndarray, members: Members, shape: Shape) -> Iterator[tuple[int, int]]:
    """(copy, original) for each origin that has the names of an earlier one, and shows the same pictures at
    another size."""
    same_names: dict[tuple[int, int], Members] = collections.defaultdict(dict)
    for origin, positions in members.items():
        if len(positions) >= _MIN_SAMPLE:
            sample = positions[:: math.ceil(len(positions) / _MAX_SAMPLE)]
            same_names[len(positions), int(rows["stem"][positions].sum())][origin] = sample
    for group in same_names.values():
        origins, sizes = list(group), np.stack([rows["size"][sample].ravel() for sample in group.values()])
        if (sizes == sizes[0]).all():
            continue
        thumbnails = np.stack([_thumbnails(staging, rows[sample], shape) for sample in group.values()])
        for at, own in enumerate(thumbnails):
            differences = thumbnails[:at] - own
            is_same = np.square(differences).mean((1, 2)) < _TOLERANCE**2 * own.var(1).mean()
            for earlier in np.flatnonzero(is_same & (sizes[:at] != sizes[at]).any(1)):
                yield origins[at], origins[earlier]


def _thumbnails(staging: Staging, rows: np.ndarray, shape: Shape) -> np.ndarray:
    """These images in grey at 8x8, [n, 64]."""
    images = (image.mean(2, np.float32) for block in staging.blocks(rows, shape) for image in block)
    return np.stack([cv2.resize(image, (8, 8), interpolation=cv2.INTER_AREA).ravel() for image in images])


def _are_two_classes(one: Origin, other: Origin) -> bool:
    """cat/ and dog/ side by side, but not cat/ and "cat copy/" or cat.zip."""
    (parent, name), (other_parent, other_name) = os.path.split(one.folders), os.path.split(other.folders)
    return one.is_folder and parent == other_parent and name not in other_name and other_name not in name
