"""The config of a run that release 0.1.0 began, in today's form."""

import hashlib
from typing import Any

from flows.data.store import ImageSet
from flows.upgrade.identity import has_old_identity, upgrade_identity

# Those configs do not say which settings the user gave. These may have come from a preset's recipe.
_FROM_RECIPES = {
    *("total_bs", "init_bs", "precision", "flip", "steps", "n_epochs", "closing_seconds", "recompute"),
    *("lr", "warmup_steps", "lr_schedule", "lr_floor", "decay_start", "decay_rate", "decay_fraction"),
    *("decay_over", "lr_pieces", "optimizer", "beta1", "beta2", "epsilon", "weight_decay", "max_grad_norm"),
    *("ema_decay", "ema_ramp", "steps_per_log", "steps_per_val", "steps_per_samples", "steps_per_dump"),
}
_SWIFT_SIZES = {"filters", "blocks", "components"}  # the first swift was smaller


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """The content of config.json, or a checkpoint's copy of it. Today's form is returned as it is."""
    if "given" in config:
        return config
    kept = {name: value for name, value in config.items() if name != "edition"}
    given = kept.keys() - _FROM_RECIPES - (_SWIFT_SIZES if kept.get("model") == "swift" else set())
    source = config.get("init_from") or config.get("restore_checkpoint")
    return (
        kept
        | {
            "run_id": config.get("run_id") or _hashed(config.get("logdir"))[:32],  # the first runs had none
            "started_from": source and _hashed(source)[:8],
            "given": sorted(given),
            "in_file_order": True,
        }
    )


def _hashed(path: str | None) -> str:
    return hashlib.sha256(ascii(path).encode()).hexdigest()


def upgrade_images(config: dict[str, Any], sets: dict[str, ImageSet]) -> dict[str, Any]:
    """A config's identities of its "train", "valid" and "test" images.

    An old identity covers only some rows. Where it fits the images in `sets`, theirs takes its place.
    """
    stored = config["images"]
    upgraded = {"test": stored["test"] if isinstance(stored.get("test"), dict) else None}
    for name in ("train", "valid"):
        old, images = stored[name], sets.get(name)
        upgraded[name] = upgrade_identity(old)
        if old and "digest" not in old and images is not None:
            lost_copies = name == "valid" and config["holdout"] and old["count"] < len(images)
            if lost_copies or has_old_identity(images, old):  # a holdout was stored without its copies
                upgraded[name] = images.identity()
    return upgraded
