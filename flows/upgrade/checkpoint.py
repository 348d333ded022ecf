"""The metadata of a checkpoint in format 1, which version 0.1.0 wrote, in today's form."""

from typing import Any

from flows.run_layout import without_paths
from flows.upgrade.identity import upgrade_identity
from flows.upgrade.run import upgrade_config

Json = dict[str, Any]

_SWIFT_NETWORK = {"reaches": [1, 2, 4, 8], "filter_taps": 0, "head_blocks": 0}


def upgrade_checkpoint(metadata: Json) -> Json:
    """Today's form is returned as it is. The tensors have not changed."""
    if metadata["format_version"] > 1:
        return metadata
    config, state = metadata["config"], dict(metadata["state"])
    began_elsewhere = any((config or {}).get(name) for name in ("init_from", "restore_checkpoint"))
    # A list of what earlier models were trained on. None stood for images of which nothing is known.
    state["unknown_ancestor"] = None in state.pop("trained_before", [None] if began_elsewhere else [])
    state["selected_on"] = upgrade_identity(state.get("selected_on"))
    for name in ("validated_on", "data_places"):  # both held paths
        state.pop(name, None)
    return metadata | {
        "spec": upgrade_spec(metadata["spec"]),
        "data": upgrade_identity(metadata["data"]),
        "config": config and without_paths(upgrade_config(config)),
        "state": state,
    }


def upgrade_spec(spec: Json) -> Json:
    """A model's description, from a checkpoint or from a run's config. Today's form is returned as it is."""
    args = spec.get("model_args", {})
    if spec.get("name") == "swift" and "simple_network" not in args:
        network = _SWIFT_NETWORK | {"simple_network": spec.get("edition", 1) == 1}
        spec = spec | {"model_args": args | network}
    return {"bits": 8} | {name: value for name, value in spec.items() if name != "edition"}
