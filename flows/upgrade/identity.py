"""What version 0.1.0 stored about a set of images, in checkpoints, configs and results.

It kept a fingerprint of 1,024 evenly spaced rows. Checkpoints added the file's path, and a digest of the
hashes of the first rows: all of them, unless the file was large.
"""

import numpy as np

from flows.data.provenance import Identity, digest, fingerprint, sample_rows
from flows.data.store import ImageSet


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
    return not (content and "labels" in content) or digest(images.labels()) == content["labels"]
