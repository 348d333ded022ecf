"""What version 0.1.0 stored about a set of images, in checkpoints, configs and results.

It kept a fingerprint of 1,024 evenly spaced rows. Checkpoints added the file's path, and a digest of the
hashes of the first rows: all of them, unless the file was large.
"""

import contextlib
import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from flows.data.options import ArrayOptions
from flows.data.provenance import Identity, digest, fingerprint, sample_rows
from flows.data.store import ImageSet, open_images
from flows.errors import FlowsError


def upgrade_identity(stored: Identity | None) -> Identity | None:
    """Today's form. Its digest is None unless the stored one covered every image."""
    if not stored or "digest" in stored:
        return stored
    content, count = stored.get("content") or {}, stored.get("count")
    identity = {
        "count": count,
        "shape": stored.get("shape"),
        "digest": content.get("digest") if content.get("rows") == count else None,
        "record": stored.get("record"),
    }
    return identity | ({"condition_digest": content["labels"]} if "labels" in content else {})


def has_old_identity(images: ImageSet, stored: Identity) -> bool:
    """Whether these are the images of an identity in the old form, as far as it can tell."""
    if (stored.get("count"), stored.get("shape")) != (len(images), list(images.shape)):
        return False
    if stored.get("fingerprint") != fingerprint(
        len(images), images.read(sample_rows(len(images), images.shape))
    ):
        return False
    content = stored.get("content")
    if content and digest(images.select(np.arange(content["rows"])).hashes()) != content["digest"]:
        return False
    return not (content and "labels" in content) or digest(images.with_labels().labels()) == content["labels"]


def old_training_hashes(checkpoint: Path) -> np.ndarray | None:
    """The hashes of the images that a checkpoint of 0.1.0 was trained on, if their files are as they were.

    Those runs kept no hashes, but their checkpoints say where the files are.
    """
    with contextlib.suppress(FlowsError, OSError, SafetensorError, LookupError, TypeError, ValueError):
        with safe_open(checkpoint, "np") as file:
            stored = json.loads(file.metadata()["flowbits"])
        hashes = []
        for identity in [stored["data"], *filter(None, stored["state"].get("trained_before", []))]:
            if "digest" in identity:
                return None
            reading = dict(identity.get("file") or {"path": stored["config"]["data"]})
            path = reading.pop("path")
            whole = open_images(str(path), "train", ArrayOptions(**reading), tuple(identity["shape"]))
            images = whole.select(np.arange(*identity.get("rows", [identity["count"]])))
            if not has_old_identity(images, identity):
                return None
            hashes.append(images.hashes())
        return np.concatenate(hashes)
    return None
