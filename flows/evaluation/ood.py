"""Out-of-distribution scores. Each is in bits/dim, and higher means more foreign.

    likelihood          the model's bound
    likelihood_ratio    minus the bound of a second, more general model (Ren et al. 2019)
    compression         minus the size of the image as a PNG (Serrà et al. 2020)

Plain likelihood favours simple images, whatever the model was trained on; the other two correct for that.
"""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
from scipy import stats

from flows.data.options import Split, show_shape
from flows.data.store import ArrayOptions, ImageSet
from flows.distributed import Group, job
from flows.errors import FlowsError
from flows.evaluation.inputs import leak_findings
from flows.evaluation.options import ScoringOptions
from flows.evaluation.scoring import Scorer, bits_per_dim
from flows.files import PathLike, read_json, write_json
from flows.gate import Output, guard
from flows.models.model import Model
from flows.runs.checkpoints import Checkpoint
from flows.runs.load import Constructor, load_shared
from flows.using.inputs import Data, chunks, first_rows, open_for
from flows.using.outputs import write_columns
from flows.version import __version__

log = logging.getLogger("flows")

_PNG_FRAME = 57  # bytes of signature, header and chunk framing, which say nothing about the image


@dataclass(frozen=True)
class Separation:
    """How well one score tells the two sets apart."""

    auroc: float
    """The chance that a foreign image scores above a familiar one: 1 is perfect, below 0.5 is backwards."""
    auroc_stderr: float | None
    familiar_mean: float
    foreign_mean: float


@dataclass(frozen=True)
class Detection:
    scores: dict[str, Separation]
    audit: dict[str, Any]
    """Which weights, data and settings gave this result."""

    def summary(self) -> str:
        lines = [f"{'score':<18}{'AUROC':<16}{'mean, --data':>12}{'mean, --other':>15}"]
        for name, found in self.scores.items():
            auroc = f"{found.auroc:.3f}" + (
                "" if found.auroc_stderr is None else f" ± {found.auroc_stderr:.3f}"
            )
            lines.append(f"{name:<18}{auroc:<16}{found.familiar_mean:>12.4f}{found.foreign_mean:>15.4f}")
        counts = f"{self.audit['data']['count']} and {self.audit['other']['count']} images"
        return "\n".join([*lines, f"{counts}, K = {self.audit['iw_samples']}; means in bits/dim"])


def detect(
    checkpoint: PathLike,
    data: Data,
    other: Data,
    *,
    reference: PathLike | None = None,
    iw_samples: int = 1,
    limit: int | None = None,
    seed: int = 0,
    weights: str = "ema",
    precision: Literal["float32", "float64"] = "float32",
    json: PathLike | None = None,
    per_image: PathLike | None = None,
    overwrite: bool = False,
    flow_constructor: Constructor = None,
    reference_constructor: Constructor = None,
    split: Split = "valid",
    arrays: ArrayOptions | None = None,
) -> Detection:
    """How well each score tells the foreign images `other` from `data`. The flags of `flows ood`."""
    given: dict[str, Any] = locals() | {"arrays": arrays or ArrayOptions()}
    options = ScoringOptions(
        **{field.name: given[field.name] for field in dataclasses.fields(ScoringOptions)}
    )
    with job() as group:
        loaded = [load_shared(group, checkpoint, weights, flow_constructor, precision)]
        if reference is not None:
            loaded.append(load_shared(group, reference, weights, reference_constructor, precision))
        return tell_apart(group, loaded, weights, {"data": data, "other": other}, options)


def tell_apart(
    group: Group,
    loaded: list[tuple[Model, Checkpoint]],
    weights: str,
    sources: dict[str, Data],
    options: ScoringOptions,
) -> Detection:
    """`detect`, for the `loaded` model and perhaps its reference, on the `sources` "data" and "other"."""
    (model, stored), second = loaded[0], loaded[1][0] if loaded[1:] else None
    for each, _ in loaded:
        each.require_bound()
    if second and second.levels != model.levels:
        raise FlowsError(
            f"--reference takes {second.spec.bits}-bit images, but the model takes {model.spec.bits}-bit "
            "ones: a ratio needs the same in both"
        )
    sets = {}
    for name, source in sources.items():  # the first settles the size
        sets[name] = first_rows(open_for(model.spec, source, options.split, options.arrays), options.limit)
        if sets[name].shape != sets["data"].shape:
            found, wanted = show_shape(sets[name].shape), show_shape(sets["data"].shape)
            raise FlowsError(f"--other holds {found} images and --data {wanted}: prepare both alike")
        model = model.for_shape(sets[name].shape)
    try:
        second = second and second.for_shape(model.shape)
    except FlowsError as error:
        raise FlowsError(f"--reference: {error}") from error
    inputs = [*(described.path for _, described in loaded), *(images.path for images in sets.values())]
    outputs = [
        Output("--json", options.json, lambda path: "reference_weights_hash" in (read_json(path) or {})),
        Output("--per-image", options.per_image, _is_table_of_scores),
    ]
    group.on_chief(lambda: guard(outputs, inputs, options.overwrite))
    for each in filter(None, [model, second]):
        each.check()
    seen, warnings = group.on_chief(lambda: leak_findings(stored, sets["data"]))
    audit: dict[str, Any] = {
        **{name: getattr(options, name) for name in ("iw_samples", "seed", "precision")},
        "weights": weights,
        "weights_hash": model.weights_hash(),
        "reference_weights_hash": second.weights_hash() if second else None,
        **{name: images.identity() for name, images in sets.items()},
        "image_shape": list(model.shape),
        "trained_shape": list(stored.spec.shape),
        "checked": model.checked,
        "likelihood": "p(x)",  # foreign images have no labels
        **seen,
        "warnings": warnings,
        "version": __version__,
    }
    group.require_same("the images and settings", audit)
    for warning in audit["warnings"]:
        log.warning("--data: %s", warning)
    familiar, foreign = (_scores(model, second, group, images, options) for images in sets.values())
    result = Detection({name: separation(familiar[name], foreign[name]) for name in familiar}, audit)
    if group.is_chief and options.json:
        write_json(options.json, {"scores": dataclasses.asdict(result)["scores"], **audit})
    if group.is_chief and options.per_image:
        columns: dict[str, list] = {
            "set": [name for name, images in sets.items() for _ in range(len(images))],
            "index": [row for images in sets.values() for row in range(len(images))],
        }
        write_columns(
            options.per_image, columns | {name: [*familiar[name], *foreign[name]] for name in familiar}
        )
    return result


def _is_table_of_scores(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(b"set,index,likelihood,")


def _scores(
    model: Model, reference: Model | None, group: Group, images: ImageSet, options: ScoringOptions
) -> dict[str, np.ndarray]:
    """Each score [N] of `images`, on every rank. The ratio needs a `reference` model."""

    def bound(scorer: Model) -> np.ndarray:
        values = bits_per_dim(scorer, group, images, options.iw_samples, options.seed, quiet=False)
        assert values is not None
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            cause = Scorer(scorer, images, None, options.seed).why_not_finite(bad[0])
            raise FlowsError(
                f"image {bad[0]} of {images.path or 'the array'} has a non-finite score: {cause}"
            )
        return values

    scores = {"likelihood": bound(model)}
    if reference is not None:
        scores["likelihood_ratio"] = scores["likelihood"] - bound(reference)
    levels = (image for rows in chunks(len(images)) for image in model.to_levels(images.read(rows)))
    scores["compression"] = scores["likelihood"] - np.fromiter(map(compressed_bits_per_dim, levels), float)
    return scores


def compressed_bits_per_dim(image: np.ndarray) -> float:
    """The size of a uint8 `image` [H, W, C] as a PNG at the highest compression."""
    planes = image if image.shape[-1] in (1, 3, 4) else image.reshape(len(image), -1)
    _, png = cv2.imencode(".png", np.ascontiguousarray(planes), [cv2.IMWRITE_PNG_COMPRESSION, 9])
    return 8 * (len(png) - _PNG_FRAME) / image.size


def separation(familiar: np.ndarray, foreign: np.ndarray) -> Separation:
    """The area under the ROC curve, ties counting half, with DeLong's standard error."""
    ranks = stats.rankdata(np.concatenate([familiar, foreign]))
    # For each image, the share of the other set that scores below it.
    under_familiar = (ranks[: len(familiar)] - stats.rankdata(familiar)) / len(foreign)
    under_foreign = (ranks[len(familiar) :] - stats.rankdata(foreign)) / len(familiar)
    error = None
    if min(len(familiar), len(foreign)) > 1:
        error = float(np.sqrt(sum(side.var(ddof=1) / len(side) for side in (under_familiar, under_foreign))))
    return Separation(float(under_foreign.mean()), error, float(familiar.mean()), float(foreign.mean()))
