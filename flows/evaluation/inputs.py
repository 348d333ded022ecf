"""How the images that are scored relate to a checkpoint: their labels, and whether it has seen them."""

from typing import Any

import numpy as np

from flows.data.audit import count_seen
from flows.data.labels import checked_labels
from flows.data.provenance import overlap, provenance_warnings
from flows.data.store import ImageSet
from flows.errors import FlowsError
from flows.runs.checkpoints import Checkpoint


def labels_for(stored: Checkpoint, images: ImageSet, given: Any = None) -> np.ndarray | None:
    """The classes to condition on: those `given`, or else the images' own. None if the model has none."""
    if not (classes := stored.spec.classes):
        if given is not None:
            raise FlowsError("this model was trained without --labels: leave out labels=")
        return None
    try:
        labels = images.labels() if given is None else checked_labels(given, len(images), "labels=")
    except FlowsError as error:
        raise FlowsError(
            f"{error}. This model is conditional; --no-labels (labels=False in Python) scores p(x) instead"
        ) from error
    if labels.max() >= classes:
        raise FlowsError(
            f"these images have the label {labels.max()}, but the model has classes 0 to {classes - 1}"
        )
    known, names = ((stored.data or {}).get("record") or {}).get("class_names"), images.class_names
    if given is None and known and names and names != known[: len(names)]:
        raise FlowsError(
            f"the classes of {images.path} are not numbered as those of the training data: "
            "prepare both from the same class folders"
        )
    return labels


def leak_findings(
    stored: Checkpoint, images: ImageSet, wait: float = 0.0
) -> tuple[dict[str, Any], list[str]]:
    """How many of the `images` were trained on, as fields of a result; and the warnings about them.

    A large training file is read in the background, for `wait` more seconds at most.
    """
    seen = count_seen(stored.trained_on, images, wait, stored.data_places)
    warnings = provenance_warnings(
        stored.data, images.identity(), seen.count is not None or seen.at_least > 0
    )
    if seen.at_least:
        warnings.insert(0, str(seen.warning()))
    return {"images_trained_on": seen.count, "images_trained_on_unknown": seen.reason}, warnings


def was_chosen_on(stored: Checkpoint, images: ImageSet) -> bool:
    """Whether `stored` was its run's best checkpoint by a validation on any of `images`."""
    selected_on = stored.state.get("selected_on")
    is_best = stored.state.get("best_step") == stored.step
    return bool(is_best and selected_on and overlap(selected_on, images.identity()))
