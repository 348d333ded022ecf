"""The JSON results of version 0.1.0. They are all in bits/dim, of a file's first rows, and hold paths."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from flows.errors import FlowsError
from flows.evaluation.sharing import short_path, with_short_paths
from flows.runs.checkpoints import read_checkpoint
from flows.upgrade.identity import upgrade_identity
from flows.upgrade.run import upgrade_config


def upgrade_result(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Today's form of a result."""
    if "unit" in stored:
        return stored
    count, first_row = stored["num_images"], stored["data"].get("rows", [0])[0]
    conditional, shape = stored.get("conditional", False), stored["model"].get("shape")
    missing = {
        "unit": "bits/dim",
        "estimate": None,
        "held_out": None,
        "per_image_iw_samples": stored["iw_samples"],
        "conditional": conditional,
        "likelihood": "p(x | y)" if conditional else "p(x)",
        "labels_hash": None,
        "exact": False,
        "checked": None,
        "edited": False,
        "code_probe": _code_probe(stored),
        "image_shape": shape,
        "trained_shape": shape,
        "images_trained_on": None,
        "images_trained_on_unknown": None,
        "images_chosen_on": None if stored["chosen_on_these_images"] else 0,
    }
    result = missing | _training(stored) | dict(stored)
    if training := result.get("training"):
        result["training"] = training | {"config": upgrade_config(training["config"])}
    result["data"], result["trained_on"] = map(upgrade_identity, (stored["data"], stored.get("trained_on")))
    if trained_on := result["trained_on"]:  # enough to tell one run's training data from another's
        trained_on["digest"] = trained_on["digest"] or stored["trained_on"].get("fingerprint")
    for key, parts in ("checkpoint", 3), ("data_path", 1):
        result[key] = stored.get(key) and short_path(stored[key], parts)
    for key in "notes", "warnings":
        result[key] = [re.sub(r"(?<= )/\S+/", "", text) for text in stored[key]]
    per_image = {"index": list(range(first_row, first_row + count))} | result.pop("per_image")
    return with_short_paths(result) | {"per_image": per_image}


def _code_probe(stored: Mapping[str, Any]) -> list[int] | None:
    """A digest of the source stood in its place. Its bytes tell versions of a user's code apart as well."""
    return None if stored.get("checked") is None else list(bytes.fromhex(stored["code_digest"]))


def _training(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The earliest results left their run's settings to the checkpoint that they name."""
    if "training" not in stored and stored.get("checkpoint"):
        with contextlib.suppress(FlowsError):
            checkpoint = read_checkpoint(stored["checkpoint"], groups=())
            if checkpoint.step == stored["step"] and checkpoint.config:
                training = {"seconds": checkpoint.state.get("seconds"), "config": checkpoint.config}
                return {"training": training, "parameters": checkpoint.parameters}
    return {}
