"""Whether a model has met the images that it is scored on, and what else makes their score misleading."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flows.data.audit import content_warnings
from flows.data.provenance import Identity, is_among, same_data, version_warnings
from flows.runs.checkpoints import Checkpoint
from flows.runs.hashes import trained_on, validated_on
from flows.upgrade.result_validation import old_validation_hashes
from flows.using.file_set import FileSet
from flows.using.inputs import Scored


@dataclass(frozen=True, eq=False)
class Leaks:
    trained_on: np.ndarray | None
    """For each image, whether the model was trained on it. None if that is not known."""
    unknown: str | None
    """Why the model may have been trained on more of them."""
    chosen_on: int
    """How many of the images chose the checkpoint as its run's best."""
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        found = 0 if self.trained_on is None else int(self.trained_on.sum())
        return {
            "images_trained_on": None if self.unknown and not found else found,
            "images_trained_on_unknown": self.unknown,
            "images_chosen_on": self.chosen_on,
            "chosen_on_these_images": self.chosen_on > 0,
        }


def find_leaks(stored: Checkpoint, origin: Path | None, images: Scored, whole: Identity) -> Leaks:
    """`origin` is the file that the weights came from, and `whole` the identity of all the images' file."""

    def among(hashes: np.ndarray | None, identity: Identity | None) -> np.ndarray | None:
        """Away from its run's hashes, a checkpoint can still recognise a whole file."""
        if hashes is not None:
            return is_among(images.hashes(), hashes)
        return np.ones(len(images), bool) if same_data(identity, whole) else None

    trained, chosen = among(trained_on(origin, stored.data) if origin else None, stored.data), None
    if stored.state.get("best_step") == stored.step:
        chosen = among(
            _validation_hashes(origin, images) if origin else None, stored.state.get("selected_on")
        )
    unknown, warnings = None, []
    if trained is None:
        unknown = "the hashes of the training images are kept in the run's folder, and were not found"
    elif stored.state.get("unknown_ancestor") and not trained.all():
        unknown = "the run started from a checkpoint whose training images are not known"
    if trained is not None and trained.any():
        warnings.append(
            f"{'at least ' if unknown else ''}{trained.sum():,} of the {len(images):,} scored images are in "
            "the training data, so their score is not a held-out one"
        )
    warnings += version_warnings(stored.data, whole)
    if isinstance(images, FileSet):
        warnings += images.content_warnings()
    else:
        warnings += content_warnings(images, stored.spec.bits or 8)
    return Leaks(trained, unknown, 0 if chosen is None else int(chosen.sum()), warnings)


def _validation_hashes(checkpoint: Path, images: Scored) -> np.ndarray | None:
    hashes = validated_on(checkpoint)
    if hashes is None and not isinstance(images, FileSet):
        return old_validation_hashes(checkpoint, images.whole)
    return hashes
