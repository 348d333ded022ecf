"""Telling the two downsampled ImageNets apart. Folder names and counts alone prove nothing."""

import hashlib
import logging
from collections.abc import Collection
from pathlib import Path

from flows.data.provenance import CHRABASZCZ, UNKNOWN, VAN_DEN_OORD

log = logging.getLogger("flows")

COUNTS = {
    VAN_DEN_OORD: {"train": 1_281_149, "valid": 49_999},
    CHRABASZCZ: {"train": 1_281_167, "valid": 50_000},
}
# SHA-256 of van den Oord's archives, as TensorFlow Datasets records them.
ARCHIVES = {
    "244a323d48f8d72f65ad8b54658c01fed68d2d7bdc77ccb43da58c11e94224e5": "train_32x32.tar",
    "862e559462b24cf736212a19f6b0d47b55c2dc8ebdaa95ccecfe71260124c8f7": "valid_32x32.tar",
    "e2a2c1947a748d0d256e98e6d82800d855441dc9e4de2e71a773f1324c4524d7": "train_64x64.tar",
    "eeac03ec4f585baf871d2b4cb9c974bfe345e74878a74e5820fe6eb1041629cd": "valid_64x64.tar",
}


def detect(stated: Collection[str], files: Collection[Path], count: int) -> tuple[str, str | None]:
    """(version, evidence) of `count` images from `files`, whose formats `stated` these versions."""
    if len(stated) > 1:
        log.warning("the source mixes versions (%s), so the result is neither", ", ".join(sorted(stated)))
        return UNKNOWN, None
    if UNKNOWN not in stated:
        return next(iter(stated)), "format"
    if count in COUNTS[VAN_DEN_OORD].values() and len(files) == 1:  # only then is it worth reading again
        with open(next(iter(files)), "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() in ARCHIVES:
                return VAN_DEN_OORD, "checksum"
    return UNKNOWN, None


def settle(declared: str | None, detected: tuple[str, str | None], resized: bool) -> tuple[str, str | None]:
    """The user's word comes first. Resized images are no longer the published set."""
    version, evidence = detected
    if declared is None or (declared == version and not resized):
        return (UNKNOWN, None) if resized else detected
    if UNKNOWN not in (declared, version) and declared != version:
        log.warning(
            "recording %s as declared, but by its %s this is the %s version", declared, evidence, version
        )
    return declared, "declared"
