"""The config of a run that release 0.1.0 began, in today's form."""

import hashlib
from typing import Any

# Settings that only the user can have given. Any other may have come from a recipe that has changed since.
_NEVER_DEFAULTS = {
    *("data", "valid_data", "test_data", "holdout", "labels", "flip", "logdir", "model", "model_args"),
    *("seed", "freeze", "minutes", "patience", "target_bpd", "max_skipped", "max_rollbacks"),
    *("restore_checkpoint", "init_from", "init_weights", "init_only"),
    *("valid_limit", "sample_count", "iw_samples", "eval_limit", "profile_steps", "debug"),
}


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """The content of config.json, or a checkpoint's copy of it. Today's form is returned as it is."""
    if "given" in config:
        return config
    # The first runs had no id, and were known by their folder.
    run_id = config.get("run_id") or hashlib.sha256(ascii(config.get("logdir")).encode()).hexdigest()[:32]
    kept = {name: value for name, value in config.items() if name != "edition"}
    return kept | {"run_id": run_id, "given": sorted(_NEVER_DEFAULTS & kept.keys()), "in_file_order": True}
