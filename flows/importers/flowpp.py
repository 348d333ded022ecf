"""The TensorFlow 1 checkpoints of the Flow++ and VFlow programs."""

import collections
import math
import re

import numpy as np

from flows.bijections.coupling import Coupling
from flows.density.spec import ModelSettings, ModelSpec
from flows.errors import FlowsError
from flows.families.registry import presets, resolve_spec
from flows.importers.variables import Hints, Variables
from flows.models.graphs import ModelGraphs
from flows.runs.checkpoints import Checkpoint

TELLTALE_NAME = r"^MixLogisticAttnCoupling(_\d+)?/"
SUFFIXES = {"raw": "", "ema": "/ExponentialMovingAverage", "optimizer/m": "/Adam", "optimizer/v": "/Adam_1"}
ADAM_POWERS = ("beta1_power", "beta2_power")


def convert(variables: Variables, hints: Hints) -> Checkpoint:
    """Raw and averaged weights, and Adam's state if it is there. The step is in the name."""
    numbered = re.search(r"-(\d+)$", hints.name)
    step = int(numbered[1]) if numbered and hints.step is None else hints.step
    if step is None:
        raise FlowsError("its name does not end in a step, as model-1000 does: give --step")
    model = ModelGraphs(_spec(variables, _preset(variables, hints)))
    names, unused = variable_names(model)
    has_adam = variables.matching("/Adam(_1)?$")
    groups = {group: end for group, end in SUFFIXES.items() if has_adam or not group.startswith("optimizer")}
    needed = [name + end for end in groups.values() for name in names.values()]
    ignored = [*ADAM_POWERS, *(name + end for name in unused for end in SUFFIXES.values())]
    variables.require(model.spec.name, needed, ignored)
    tensors = {
        group: {path: variables.read(names[path] + end, shape) for path, shape in model.layout.shapes.items()}
        for group, end in groups.items()
    }
    state = {"optimizer_steps": _adam_steps(variables, step)} if has_adam else {}
    return Checkpoint(model.spec, step, tensors, state=state)


def _adam_steps(variables: Variables, step: int) -> int:
    """Adam's t, from beta2_power = β₂^(t+1). Once that underflows, t no longer matters."""
    power = float(variables.load("beta2_power")) if "beta2_power" in variables.shapes else 0.0
    if power < 1e-30:
        return step
    return max(0, round(math.log(power) / math.log(np.float32(0.999))) - 1)


def _preset(variables: Variables, hints: Hints) -> str:
    has = variables.matching
    family = "vflow" if has("^(q_context_proc|context_proc_1)/") else "flowpp"
    data = "cifar10" if has("/proj_in/") else "imagenet32" if has("/V$") else "imagenet64"
    fitting = [name for name in presets() if name.startswith(f"{family}-{data}")]
    if hints.model and hints.model not in fitting:
        raise FlowsError(f"its variables are those of {' or '.join(fitting)}, not of --model {hints.model}")
    if hints.model or len(fitting) == 1:
        return hints.model or fitting[0]
    if hints.bits not in (5, 8):
        choices = " or --model ".join(fitting)
        raise FlowsError(f"it cannot say how many bits it models: add --bits 8 or 5, or --model {choices}")
    return next(name for name in fitting if name.endswith("5bit") == (hints.bits == 5))


def _spec(variables: Variables, name: str) -> ModelSpec:
    """The preset's sizes, read from the last coupling, which is the main flow's."""
    last = max(
        (found.split("/")[0] for found in variables.matching(TELLTALE_NAME)), key=lambda s: (len(s), s)
    )
    kernel = "V" if name.endswith("imagenet32") else "W"
    first, final = ("proj_in", "proj_out") if name.endswith("cifar10") else ("c1", "c2")
    *_, half, filters = variables.shape(f"{last}/{first}/{kernel}", 4)
    outputs = variables.shape(f"{last}/{final}/{kernel}", 4)[-1]
    blocks = variables.count(rf"{last}/block(\d+)/")
    # The last coupling reads, for each channel of the flow's input: half of 4, all 4, or all 64.
    per_channel = {"vflow-cifar10": 2, "vflow-imagenet32": 4, "vflow-imagenet64": 64}
    extra_dims = half // per_channel[name] - 3 if name in per_channel else 0
    settings = ModelSettings(
        filters=filters, blocks=blocks, components=(outputs // half - 2) // 3, extra_dims=extra_dims
    )
    shape = presets()[name].shape
    assert shape
    return resolve_spec(name, shape, settings)


_BLOCK_PARTS = {"conv": "c{i}", "ln1": "dqln{i}", "attn": "dqattn{i}", "ln2": "ln{i}"}


def variable_names(model: ModelGraphs) -> tuple[dict[str, str], list[str]]:
    """Their name for each of our paths, and the position tables that they hold but never use."""
    cifar = model.spec.name.endswith("cifar10")
    ends = {} if cifar else {"proj_in": "c1", "proj_out": "c2"}
    counts: collections.Counter[str] = collections.Counter()
    names: dict[str, str] = {}
    unused: list[str] = []

    def numbered(kind: str) -> str:  # per kind, in the order in which data meets them
        counts[kind] += 1
        return kind if counts[kind] == 1 else f"{kind}_{counts[kind] - 1}"

    for path, member in model.parts.walk():
        if path.endswith("/norm"):
            scope = numbered("Norm")
            names |= {f"{path}/{half}/{v}": f"{scope}/norm{half}/{v}" for half in "01" for v in "gb"}
        elif path.endswith("/pointwise"):
            scope = numbered("Pointwise")
            names |= {f"{path}/{half}/W": f"{scope}/W{half}" for half in "01"}
        elif isinstance(member, Coupling):
            attends = member.network.positions is not None
            scope = numbered("MixLogisticAttnCoupling" if attends else "MixLogisticCoupling")
            unused += [] if attends else [f"{scope}/pos_emb"]
            for inner in member.network.parameters():
                head, slash, rest = inner.partition("/")
                head = (ends | {"positions": "pos_emb"}).get(head, head)
                names[f"{path}/net/{inner}"] = f"{scope}/{head}{slash}{rest}"
    for path in model.layout.shapes:
        if match := re.fullmatch(r"(dequant|posterior)/context/(.*)", path):
            names[path] = _context_name(model.spec.name, *match.groups())
    return names, unused


def _context_name(preset: str, lift: str, path: str) -> str:
    scope, first, prefix = "context_proc", "proj", ""
    if lift == "posterior":
        scope, first, prefix = {
            "vflow-cifar10": ("context_proc_1", "proj_q", "q_"),
            "vflow-imagenet32": ("q_context_proc", "proj", ""),
            "vflow-imagenet64": ("q_context_proc", "q_proj", "q_"),
        }[preset]
    if match := re.fullmatch(r"block(\d+)/(\w+)/(.*)", path):
        number, part, rest = match.groups()
        return f"{scope}/{prefix}{_BLOCK_PARTS[part].format(i=number)}/{rest}"
    return f"{scope}/{path.replace('proj_in', first).replace('positions', 'pos_emb_dq')}"
