"""What is said beside a figure, in the same words wherever it is shown: printed, in a table or on a page.

`fields` is a result's JSON, with `score` in its keys (see `flows.evaluation.units`).
"""

from collections.abc import Mapping
from typing import Any

from flows.data.options import show_shape
from flows.data.provenance import alteration

Fields = Mapping[str, Any]


def show_setting(name: str, value: Any) -> str:
    text = str(value)
    return f"{name}={text if len(text) <= 40 else text[:37] + '...'}"


def describe(fields: Fields) -> str:
    """What the figure is of: "K = 16, 10000 images, 8-bit, ema weights of step 900"."""
    draws = f"{'estimate for ' if fields['estimate'] else ''}K = {fields['iw_samples']}"
    weights = f"{fields['weights']} weights of step {fields['step']}"
    parts = [
        "exact" if fields["exact"] else draws,
        f"{fields['num_images']} image{'' if fields['num_images'] == 1 else 's'}",
        f"{fields['bits']}-bit" if fields["bits"] else "continuous",
        "a model in memory" if fields["weights"] == "given" else weights,
    ]
    if fields["conditional"] or fields["model"].get("classes"):
        parts.append(("conditional: " if fields["conditional"] else "") + fields["likelihood"])
    return ", ".join(parts)


def qualifiers(fields: Fields) -> list[str]:
    """Each way in which the figure is not the full score of a whole file of unseen, unaltered images."""
    count, total, lines = fields["num_images"], fields["data"]["count"], []
    if count < total:
        lines.append(f"part of the data: {count:,} of its {total:,} images")
    if fields["estimate"]:
        lines.append(
            f"an estimate, within {fields['tolerance']:g} of the full evaluation with "
            f"{fields['estimate']['confidence']:.0%} confidence"
        )
    if leaked := fields["images_trained_on"]:
        rest = (fields["held_out"] or {}).get("score")
        without = "" if rest is None else f"; without them the score is {rest:.4f}"
        at_least = "at least " if fields["images_trained_on_unknown"] else ""
        lines.append(f"{at_least}{leaked:,} of the {count:,} images were trained on{without}")
    if fields["chosen_on_these_images"]:
        chosen = f"{fields['images_chosen_on']:,}" if fields["images_chosen_on"] else "some"
        lines.append(
            f"{chosen} of the {count:,} images chose this checkpoint as its run's best, which slightly "
            "flatters their score"
        )
    if altered := alteration(fields["data"]):
        lines.append(f"{altered}, so it compares only with figures on data prepared alike")
    trained = show_shape(fields["trained_shape"][:2])
    if fields["image_shape"] is None:
        lines.append(f"images of several sizes, weighted by their pixels; the model was trained on {trained}")
    elif fields["image_shape"] != fields["trained_shape"]:
        scored = show_shape(fields["image_shape"][:2])
        lines.append(f"these images are {scored}, and the model was trained on {trained}")
    if fields["checked"] is False:
        lines.append("the model's own code was not checked (--no-check), so this may not be a bound")
    if fields["edited"]:
        lines.append("the model's code may have been edited since it was trained (--edited)")
    return lines


def remarks(fields: Fields) -> list[str]:
    """The qualifiers, and the details that belong beside a single result."""
    lines = qualifiers(fields)
    if fields["estimate"]:
        saving = fields["num_images"] * fields["iw_samples"] / fields["draws"]
        lines.append(
            f"{fields['draws']:,} draws, {saving:.3g} times fewer: {fields['estimate']['images_at_k']} "
            f"images had K, and the others {fields['per_image_iw_samples']}"
        )
    has_own_code = fields["checked"] is not None
    if has_own_code and (arguments := fields["model"].get("model_args")):
        lines.append("model arguments: " + ", ".join(show_setting(*item) for item in arguments.items()))
    return lines
