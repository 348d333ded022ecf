"""The TensorFlow 1 checkpoints of the Glow program."""

import re

import numpy as np

from flows.density.spec import ModelSettings, ModelSpec
from flows.errors import FlowsError
from flows.families.registry import presets
from flows.importers.variables import Hints, Variables
from flows.models.code import Code
from flows.models.graphs import ModelGraphs
from flows.runs.checkpoints import Checkpoint

TELLTALE_NAME = r"^model/\d+/\d+/"

_PASSED_OVER = r"/ExponentialMovingAverage$|/Adam(_1)?$|^beta\d_power$|^Variable(_\d+)?$"
_ACTNORM = {"b": "actnorm_center/b", "logs": "actnorm_scale/logs"}
_LAYERS = {"proj_in": "l_1", "block0": "l_2", "proj_out": "l_last"}


def convert(variables: Variables, hints: Hints) -> Checkpoint:
    """The program scores its raw weights, so they stand for our averaged ones too."""
    _refuse_variants(variables)
    model = ModelGraphs(_spec(variables, hints))
    names = {path: variable_name(path) for path in model.layout.shapes}
    variables.require("Glow", names.values(), variables.matching(_PASSED_OVER))
    arrays = {path: variables.read(names[path], shape) for path, shape in model.layout.shapes.items()}
    for path, array in arrays.items():
        # Their squeeze orders channels [channel, row, column], and ours [row, column, channel]. The first
        # actnorm and matrix of each scale take up the difference.
        if re.search("/steps/0/(norm|pointwise)/", path):
            arrays[path] = array.reshape(len(array) // 4, 4, -1).swapaxes(0, 1).reshape(array.shape)
        if path.endswith("pointwise/W") and not np.linalg.slogdet(array)[0]:
            raise FlowsError(f"{names[path]} is singular: import a checkpoint from before the run diverged")
    return Checkpoint(model.spec, hints.step or 0, {"raw": arrays, "ema": arrays})


def variable_name(path: str) -> str:
    """Their name for one of our parameters."""
    level, (*parts, leaf) = path.count("coarser/1/"), path.replace("coarser/1/", "").split("/")[1:]
    match parts:
        case ["top", _]:
            return f"model/prior/p/{leaf}"
        case ["prior", _]:
            return f"model/pool{level}/conv/{leaf}"
        case [_, step, "norm"]:
            return f"model/{level}/{step}/{_ACTNORM[leaf]}"
        case [_, step, "pointwise"]:
            return f"model/{level}/{step}/invconv/W"
    leaf = leaf if parts[-1] == "proj_out" else _ACTNORM.get(leaf, leaf)
    return f"model/{level}/{parts[1]}/f1/{_LAYERS[parts[-1]]}/{leaf}"


def _refuse_variants(variables: Variables) -> None:
    for variant, found in [
        ("is class-conditional (--ycond)", variables.matching("y_emb|classifier")),
        ("shuffles its channels (--flow_permutation 1)", variables.matching("shuffle|indices")),
        ("reverses its channels (--flow_permutation 0)", not variables.matching("/invconv/")),
    ]:
        if found:
            raise FlowsError(
                f"this Glow {variant}: only unconditional ones with 1×1 convolutions are supported"
            )


def _spec(variables: Variables, hints: Hints) -> ModelSpec:
    scales, depth = variables.count(r"model/(\d+)/\d+/"), variables.count(r"model/0/(\d+)/")
    squeezed = variables.shape("model/0/0/invconv/W", 2)[0]
    *_, width, outputs = variables.shape("model/0/0/f1/l_last/W", 4)
    size, bits = hints.size, hints.bits
    if hints.model:
        published = presets()[hints.model].shape
        if not published or not hints.model.startswith("glow-"):
            raise FlowsError(f"its variables are those of the published Glow, not of --model {hints.model}")
        size, bits = size or published[:2], bits or 8
    if not size or not bits:
        wanted = " and ".join(flag for flag, known in [("--size S", size), ("--bits B", bits)] if not known)
        raise FlowsError(
            f"a Glow checkpoint says neither the size of its images nor their bits: add {wanted}, or a "
            "preset such as --model glow-cifar10"
        )
    if any(side % 2**scales for side in size):
        raise FlowsError(f"it has {scales} levels, so --size must be a multiple of {2**scales}")
    nearest = "glow-imagenet64" if max(size) > 32 else "glow-imagenet32" if depth == 48 else "glow-cifar10"
    settings = ModelSettings(bits=bits, filters=width - 1, scales=scales, steps_per_level=depth)
    variant = dict(additive=outputs < squeezed, top_prior=bool(variables.matching("^model/prior/p/")))
    return Code().describe(hints.model or nearest, (*size, squeezed // 4), settings, variant)
