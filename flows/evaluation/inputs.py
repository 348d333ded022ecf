"""Opening the images that are scored, with their condition. None of this loads TensorFlow."""

from typing import Any

from flows.data.options import show_shape
from flows.data.store import ImageSet
from flows.errors import FlowsError
from flows.evaluation.options import ScoringOptions
from flows.gate import Output
from flows.ingest.image_files import is_image_files
from flows.runs.checkpoints import Checkpoint
from flows.using.file_set import FileSet
from flows.using.inputs import Scored, open_for

_NO_LABELS = "This model is conditional; --no-labels (labels=False in Python) scores p(x) instead"


def open_scored(
    stored: Checkpoint, data: Any, options: ScoringOptions, labels: Any = True, condition: Any = None
) -> Scored:
    """The images of `data` that `options` ask for, with the condition that the model of `stored` takes.

    `labels` is True for those stored with the data, False for none, or an array of classes.
    """
    spec = stored.spec
    if not isinstance(labels, bool | None) and not spec.classes:
        raise FlowsError("this model was trained without --labels: leave out labels=")
    if condition is not None and not spec.condition_shape:
        raise FlowsError("this model was trained without --condition: leave that out")
    needs_labels = bool(spec.classes) and labels is not False
    if is_image_files(data):
        if spec.continuous or spec.condition_shape:
            kind = "continuous data" if spec.continuous else "a --condition"
            raise FlowsError(f"this model is for {kind}, so --data must be an array and not image files")
        if needs_labels:
            raise FlowsError(f"image files get their labels from `flows prepare`. {_NO_LABELS}")
        return FileSet(data, spec.shape[2], options.arrays.pixel_range, options.limit)
    images = open_for(spec, data, options.split, options.arrays)
    if needs_labels:
        images = _with_labels(stored, images, None if labels is True else labels)
    elif condition is not None:
        images = images.with_condition(condition, spec.condition_shape)
    elif spec.condition_shape and not images.condition_shape:
        raise FlowsError(
            f"this model takes a condition of shape {list(spec.condition_shape)} for each image: "
            "give --condition FILE (condition= in Python)"
        )
    return images.sample(options.limit)


def _with_labels(stored: Checkpoint, images: ImageSet, given: Any) -> ImageSet:
    try:
        images = images.with_labels(given)
    except FlowsError as error:
        raise FlowsError(f"{error}. {_NO_LABELS}") from error
    trained_names = ((stored.data or {}).get("record") or {}).get("class_names") or []
    first_names = trained_names[: len(images.class_names or ())]  # the images may lack the last classes
    images.require_classes(stored.spec.classes or 0, first_names if given is None else None)
    return images


def open_ood_sets(
    stored: Checkpoint, sources: tuple[Any, Any], conditions: tuple[Any, Any], options: ScoringOptions
) -> dict[str, Scored]:
    """The familiar and the foreign images of `flows ood`, as "data" and "other"."""
    if stored.spec.condition_shape and any(condition is None for condition in conditions):
        raise FlowsError("this model takes a condition: give --condition and --other-condition")
    data, other = (open_scored(stored, sources[side], options, False, conditions[side]) for side in (0, 1))
    if isinstance(data, ImageSet) and isinstance(other, ImageSet) and data.shape != other.shape:
        found, wanted = show_shape(other.shape), show_shape(data.shape)
        raise FlowsError(f"--other holds {found} images and --data {wanted}: prepare both alike")
    return {"data": data, "other": other}


def result_outputs(options: ScoringOptions) -> list[Output]:
    """The files of `flows evaluate`, for the overwrite rule."""
    return [
        Output("--json", options.json, "evaluation"),
        Output("--per-image", options.per_image, "per-image"),
    ]


def ood_outputs(options: ScoringOptions) -> list[Output]:
    return [Output("--json", options.json, "ood"), Output("--per-image", options.per_image, "ood per-image")]
