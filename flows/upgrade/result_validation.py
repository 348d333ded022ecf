"""Which images chose a checkpoint of version 0.1.0. Its run kept no hashes, but took a file's first rows."""

import contextlib
import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from flows.data.provenance import fingerprint, sample_rows
from flows.data.store import ImageSet


def old_validation_hashes(checkpoint: Path, whole: ImageSet) -> np.ndarray | None:
    """The hashes of the images that an old `checkpoint` was validated on, if they are in the file `whole`."""
    with contextlib.suppress(OSError, SafetensorError, LookupError, TypeError, ValueError):
        with safe_open(checkpoint, "np") as file:
            state = json.loads(file.metadata()["flowbits"])["state"]
        valid = state["selected_on"]
        wanted, first = valid.get("part_of") or valid["fingerprint"], valid.get("rows", [0])[0]
        if fingerprint(len(whole), whole.read(sample_rows(len(whole), whole.shape))) == wanted:
            return whole.select(first + np.arange(state["valid_count"])).hashes()
    return None
