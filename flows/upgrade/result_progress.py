"""The progress files of version 0.1.0, which hold the draws of a file's first rows and a hash of each row."""

import contextlib
import json
from pathlib import Path

import numpy as np

from flows.data.store import ImageSet
from flows.density.sums import no_draws
from flows.evaluation.progress import DAMAGE, PATTERN, Progress, read_arrays
from flows.using.inputs import Scored


def restore_old_progress(progress: Progress, images: Scored) -> None:
    """Fill `progress` from an old file nearby, if one is of the same weights, settings and images."""
    if not isinstance(images, ImageSet):
        return
    wanted = json.loads(progress.key)
    for path in (*progress.path.parent.glob(PATTERN), *Path().glob(PATTERN)):
        with contextlib.suppress(*DAMAGE):
            key = json.loads(str(read_arrays(path, "key")["key"]))
            is_same = all(key[name] == wanted[name] for name in ("weights_hash", "seed", "precision"))
            # Any model setting that is only in one of the two was added or dropped by a later version.
            shared = key["model"].keys() & wanted["model"].keys()
            is_same &= all(key["model"][name] == wanted["model"][name] for name in shared)
            if key["format"] == 1 and is_same and _restore(progress, read_arrays(path), images.whole):
                return


def _restore(progress: Progress, old: dict[str, np.ndarray], whole: ImageSet) -> bool:
    rows = np.arange(min(len(whole), len(old["checksums"])))
    first = whole.select(rows)
    marks = first.hashes() + (first.labels().astype(np.uint64) if first.has_labels else np.uint64(0))
    is_conditional = json.loads(str(old["key"])).get("conditional", False)
    rows = rows[marks == old["checksums"][rows]]
    if is_conditional != first.has_labels or not len(rows):
        return False
    arrays = {"rows": rows, "probe": np.array("null")}
    for name in filter(str.isdigit, old):
        table = arrays[name] = no_draws(len(rows))
        for field in table.dtype.names or ():  # the earliest kept no pair gains
            table[field] = old[name][field][rows] if field in (old[name].dtype.names or ()) else np.nan
        table[table["draws"] == 0] = no_draws(1)
    progress.restore(arrays)
    return True
