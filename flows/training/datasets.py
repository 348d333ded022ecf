"""The images of a run: which they are, whether they are still the same, and what is wrong with them."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flows.data.audit import content_warnings, count_seen
from flows.data.options import PixelOptions, Shape, Split, show_shape
from flows.data.provenance import Identity
from flows.data.store import QUICK_BYTES, ImageSet, has_split, open_images, same_data
from flows.errors import FlowsError
from flows.models.registry import presets
from flows.training.config import TrainConfig
from flows.training.settings import Settings, arrays_in
from flows.training.state import State

log = logging.getLogger("flows")


@dataclass(frozen=True)
class Datasets:
    train: ImageSet
    """The training file, less any images held out."""
    valid: ImageSet | None
    """The images that choose the best checkpoint."""
    test: ImageSet | None
    """The images of the closing evaluation."""
    has_test_data: bool
    """Whether those were given for that purpose."""
    labelled: bool

    def labels(self, images: ImageSet) -> np.ndarray | None:
        return images.labels() if self.labelled else None

    def contents(self) -> dict[str, Any]:
        """What tells each set from any other: all of its pixels, or of a large one a sample."""
        sets = {"train": self.train, "valid": self.valid, "test": self.test}
        return {
            name: images.full_identity()["content"] if _is_small(images) else images.identity()["fingerprint"]
            for name, images in sets.items()
            if images is not None
        }

    def require_classes(self, classes: int) -> None:
        """Refuse labels that a model of that many classes does not have, or that mean something else."""
        for what, images in [("training", self.train), ("validation", self.valid), ("test", self.test)]:
            if images is None:
                continue
            if (highest := images.labels().max()) >= classes:
                raise FlowsError(
                    f"the {what} images have the label {highest}, but the classes are 0 to {classes - 1}"
                )
            if images.class_names and self.train.class_names not in (None, images.class_names):
                raise FlowsError(
                    f"the {what} images have other class names than the training images, so their labels "
                    "mean something else: prepare both from the same classes"
                )

    def warn(self, bits: int, state: State) -> None:
        """Say what would make this run's bits/dim misleading."""
        for warning in content_warnings(self.train, bits):
            log.warning("training images: %s", warning)
        if self.valid is not None:
            valid = self.valid.subset(0, QUICK_BYTES // math.prod(self.valid.shape))
            seen = count_seen([self.train, *state.trained_before], valid, places=state.data_places)
            if leak := seen.warning("validation images"):
                log.log(logging.WARNING if seen.at_least else logging.INFO, "%s", leak)


def open_datasets(
    config: TrainConfig, settings: Settings, shape: Shape | None = None, validated_on: Identity | None = None
) -> Datasets:
    """`shape` is the model's, if it has one already. `validated_on` is for a run that is being continued."""
    inputs, options, arrays = config.inputs, config.arrays, arrays_in(settings)

    def source(prefix: str, split: Split, shape: Shape | None, any_size: bool = False) -> ImageSet | None:
        name, labels = f"{prefix}data", arrays.get(f"{prefix}labels")
        if name not in arrays:
            if labels is not None:
                raise FlowsError(
                    f"{prefix}labels= goes with an array as {name}=; a file's labels lie beside it"
                )
            return open_images(settings[name], split, options, shape, any_size) if name in settings else None
        if inputs.labels and labels is None:
            raise FlowsError(f"the array {name}= needs its labels too: give {prefix}labels=")
        images = ImageSet.from_array(arrays[name], options, labels)
        if shape and not any_size and images.shape != shape:
            found, wanted = show_shape(images.shape), show_shape(shape or ())
            raise FlowsError(f"{name} holds {found} images, but the model takes {wanted}")
        return images

    preset = presets().get(config.model or "")
    if preset and preset.shape and inputs.data and not (shape or options.wanted_size):
        own_size = replace(options, size=show_shape(preset.shape[:2]))
        if any(inputs.data.glob(f"train_{own_size.size}.np[yz]")):  # settles a folder of several sizes
            options = own_size
    train = source("", "train", shape, any_size=bool(config.origin.init_from))
    assert train is not None
    valid, test = source("valid_", "valid", train.shape), source("test_", "valid", train.shape)
    if valid is None and inputs.data and has_split(inputs.data, "valid", options):
        valid = open_images(inputs.data, "valid", options, train.shape)
    has_test_data, test = test is not None, test or valid
    if inputs.holdout:
        if (kept := len(train) - inputs.holdout) < 1:
            raise FlowsError(
                f"--holdout {inputs.holdout} leaves none of the {len(train)} images: hold out fewer"
            )
        train, valid = train.subset(0, kept), train.subset(kept, len(train))
        if _is_small(train.whole) and not same_data(validated_on, valid.identity()):
            valid = _without_copies(valid, train, inputs.labels)
    if valid is None and config.monitoring.valid_limit != 0:
        file = f" (valid_{show_shape(train.shape[:2])}.npy)" if inputs.data else ""
        raise FlowsError(
            f"{inputs.data or 'the array'} has no validation images{file}: give --valid-data FILE, "
            "take some from the training images with --holdout N, or do without with --valid-limit 0"
        )
    return Datasets(train, valid, test or valid, has_test_data, inputs.labels)


def _without_copies(held_out: ImageSet, train: ImageSet, labelled: bool) -> ImageSet:
    """The images of `held_out` that are not in `train` too. If that leaves none, a later warning says so."""
    rows = np.flatnonzero(~np.isin(held_out.checksums(), train.checksums()))
    if len(rows) in (0, len(held_out)):
        return held_out
    log.warning(
        "%d of the %d held-out images are duplicates of training images, so validation uses the other %d",
        *(len(held_out) - len(rows), len(held_out), len(rows)),
    )
    labels = held_out.labels()[rows] if labelled else None
    return ImageSet.from_array(held_out.read(rows), PixelOptions("8bit", "nhwc"), labels)


def _is_small(images: ImageSet) -> bool:
    """Whether it can be read through at start-up."""
    return len(images) * math.prod(images.shape) <= QUICK_BYTES
