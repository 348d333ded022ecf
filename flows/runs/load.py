"""From a checkpoint to a model that can score and sample."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from flows.errors import FlowsError, unknown
from flows.files import PathLike
from flows.models.model import Model
from flows.models.registry import find_preset, presets
from flows.runs.checkpoints import Checkpoint, read_checkpoint

if TYPE_CHECKING:
    from flows.distributed import Group

Constructor = Callable | str | None


def load(
    checkpoint: PathLike,
    weights: str = "ema",
    flow_constructor: Constructor = None,
    precision: str = "float32",
) -> Model:
    """The model in `checkpoint`: a checkpoint file, a run folder (its newest) or an imported one.

    `weights` is "ema" or "raw". Presets load unaided. A model of your own needs its `flow_constructor`
    again, as a function or as "module:function": a name found in a file is never imported.
    """
    stored = _read(checkpoint, weights)
    model = build_model(stored, flow_constructor, precision)
    model.set_weights(pack_group(model, stored, weights))
    return model


def load_shared(
    group: "Group",
    checkpoint: PathLike,
    weights: str = "ema",
    flow_constructor: Constructor = None,
    precision: str = "float32",
    into: Model | None = None,
) -> tuple[Model, Checkpoint]:
    """As `load`, on every rank, with only rank 0 reading. Also returns the checkpoint without its tensors.

    `into` is a model of the same spec to take the weights, which saves compiling a new one.
    """
    on_chief: list[Checkpoint] = []
    flat: list[np.ndarray] = []

    def read() -> Checkpoint:
        on_chief.append(_read(checkpoint, weights))
        return dataclasses.replace(on_chief[0], tensors={})

    described = group.on_chief(read)
    model = into or build_model(described, flow_constructor, precision)
    group.on_chief(lambda: flat.append(pack_group(model, on_chief.pop(), weights)))
    model.set_weights(group.broadcast_array(flat.pop() if flat else None))
    return model, described


def pack_group(model: Model, checkpoint: Checkpoint, group: str) -> np.ndarray:
    """One group of the checkpoint's tensors as the model's flat vector."""
    try:
        return model.layout.pack(checkpoint.tensors[group])
    except FlowsError as error:
        raise FlowsError(f"{checkpoint.path} does not fit the model: {error}") from error


def _read(checkpoint: PathLike, weights: str) -> Checkpoint:
    if weights not in ("ema", "raw"):
        raise unknown("kind of weights", weights, ["ema", "raw"])
    return read_checkpoint(checkpoint, [weights])


def build_model(stored: Checkpoint, flow_constructor: Constructor, precision: str) -> Model:
    """The model that `stored` describes, without weights."""
    name = stored.spec.name
    if isinstance(flow_constructor, str):
        if flow_constructor in presets() and flow_constructor != name:
            raise FlowsError(
                f"{stored.path} holds the model {name!r}, not {flow_constructor!r}: drop --model"
            )
        flow_constructor = find_preset(flow_constructor)
    if flow_constructor is None and name not in presets():
        raise FlowsError(
            f"{stored.path} holds the model {name!r}, which is not a preset: "
            "name its constructor with --model module:function (flow_constructor= in Python)"
        )
    return Model(stored.spec, flow_constructor, precision)
