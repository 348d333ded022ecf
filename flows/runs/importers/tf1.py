"""Importing the TensorFlow 1 checkpoints of the Flow++ and VFlow programs."""

import collections
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from flows.backend import tf
from flows.bijections.coupling import Coupling
from flows.data.provenance import declared_identity
from flows.errors import FlowsError, unknown
from flows.files import PathLike
from flows.models.graphs import ModelGraphs
from flows.models.registry import presets, resolve_spec
from flows.models.spec import ModelSettings, ModelSpec
from flows.runs.checkpoints import Checkpoint, save_checkpoint
from flows.runs.layout import Run

SUFFIXES = {"raw": "", "ema": "/ExponentialMovingAverage", "optimizer/m": "/Adam", "optimizer/v": "/Adam_1"}
ADAM_POWERS = ("beta1_power", "beta2_power")

Shapes = dict[str, list[int]]


def import_tf1(
    prefix: PathLike,
    out: PathLike,
    model: str | None = None,
    data_version: str | None = None,
    step: int | None = None,
) -> Path:
    """Convert the checkpoint `prefix` (such as model-1000) into the folder `out`, and return the new file.

    `model` is needed only for a 64×64 Flow++ checkpoint, which cannot say whether it is 5-bit or 8-bit.
    `step` is by default the number in the name.
    """
    prefix = _find(Path(prefix))
    data = declared_identity(data_version) if data_version else None
    step = _step(prefix) if step is None else step
    if step < 0:
        raise FlowsError(f"--step must not be negative, not {step}")
    if Run(out).checkpoints() or (Path(out) / "config.json").exists():
        raise FlowsError(f"{out} already holds a run or a checkpoint: give --out a new folder")
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        checkpoint = _convert(reader, model, step)
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        cause = str(getattr(error, "message", error)).splitlines()[0]
        raise FlowsError(f"{prefix} is damaged or incomplete ({cause}): copy all its files again") from error
    except FlowsError as error:
        raise FlowsError(f"cannot import {prefix}: {error}") from error
    checkpoint.data = data
    return save_checkpoint(out, checkpoint)


def _find(path: Path) -> Path:
    """The prefix itself, from it, from one of its files, or from the only folder that holds it."""
    if path.is_dir():
        found = sorted(path.glob("*.index"))
        if len(found) != 1:
            raise FlowsError(
                f"{path} holds {len(found)} TensorFlow 1 checkpoints: name one, as in model-1000"
            )
        path = found[0]
    prefix = Path(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path)))
    if not Path(f"{prefix}.index").is_file():
        raise FlowsError(f"{prefix}.index does not exist: give the prefix of a checkpoint, as in model-1000")
    return prefix.absolute()


def _step(prefix: Path) -> int:
    match = re.search(r"-(\d+)$", prefix.name)
    if not match:
        raise FlowsError(f"the name {prefix.name} does not end in a step, as model-1000 does: give --step")
    return int(match[1])


def _convert(reader: Any, preset: str | None, step: int) -> Checkpoint:
    shapes: Shapes = reader.get_variable_to_shape_map()
    model = ModelGraphs(_spec(shapes, preset))
    names, unused = variable_names(model)
    has_adam = any(name.endswith(("/Adam", "/Adam_1")) for name in shapes)
    groups = {group: end for group, end in SUFFIXES.items() if has_adam or not group.startswith("optimizer")}
    needed = [name + end for end in groups.values() for name in names.values()]
    allowed = {*needed, *ADAM_POWERS, *(name + end for name in unused for end in SUFFIXES.values())}
    problems = [
        f"{problem} {found[0]}" + (f" and {len(found) - 1} more" if len(found) > 1 else "")
        for problem, found in [
            ("lacks the variable", [name for name in needed if name not in shapes]),
            ("has the left-over variable", sorted(shapes.keys() - allowed)),
        ]
        if found
    ]
    if problems:
        raise FlowsError(f"read as {model.spec.name}, it {', and '.join(problems)}")

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if tuple(shapes[name]) not in (shape, (1, 1, 1, *shape)):  # the latter: CIFAR-10's layer norms
            raise FlowsError(f"{name} has shape {shapes[name]}, but {model.spec.name} needs {list(shape)}")
        array = np.asarray(reader.get_tensor(name), np.float32).reshape(shape)
        if not np.isfinite(array).all():
            raise FlowsError(
                f"{name} holds NaN or infinity: import a checkpoint from before the run diverged"
            )
        return array

    tensors = {
        group: {path: read(names[path] + end, shape) for path, shape in model.layout.shapes.items()}
        for group, end in groups.items()
    }
    state = {"optimizer_steps": _adam_steps(reader, step)} if has_adam else {}
    return Checkpoint(model.spec, step, tensors, state=state)


def _adam_steps(reader: Any, step: int) -> int:
    """Adam's t, from beta2_power = β₂^(t+1). Once that underflows, t no longer matters."""
    power = float(reader.get_tensor("beta2_power")) if reader.has_tensor("beta2_power") else 0.0
    if power < 1e-30:
        return step
    return max(0, round(math.log(power) / math.log(np.float32(0.999))) - 1)


def _spec(shapes: Shapes, preset: str | None) -> ModelSpec:
    """The preset and its sizes, read from the last coupling, which is the main flow's."""
    matches = [re.match(r"MixLogisticAttnCoupling(?:_(\d+))?/", name) for name in shapes]
    numbers = [int(match[1] or 0) for match in matches if match]
    if not numbers:
        raise FlowsError("it has no MixLogisticAttnCoupling, so it is not from the Flow++ or VFlow programs")
    last = f"MixLogisticAttnCoupling_{max(numbers)}/"
    inner = {name.removeprefix(last): shape for name, shape in shapes.items() if name.startswith(last)}
    name = _preset(shapes, preset)

    def channels(layer: str) -> list[int]:
        kernel = f"{layer}/{'V' if name.endswith('imagenet32') else 'W'}"
        if kernel not in inner:
            raise FlowsError(f"read as {name}, it lacks the variable {last}{kernel}")
        return inner[kernel][2:]

    first, final = ("proj_in", "proj_out") if name.endswith("cifar10") else ("c1", "c2")
    (half, filters), (_, outputs) = channels(first), channels(final)
    blocks = len({path.split("/")[0] for path in inner if path.startswith("block")})
    # The last coupling reads, for each channel of the flow's input: half of 4, all 4, or all 64.
    per_channel = {"vflow-cifar10": 2, "vflow-imagenet32": 4, "vflow-imagenet64": 64}
    extra_dims = half // per_channel[name] - 3 if name in per_channel else 0
    settings = ModelSettings(
        filters=filters, blocks=blocks, components=(outputs // half - 2) // 3, extra_dims=extra_dims
    )
    shape = presets()[name].shape
    assert shape
    return resolve_spec(name, shape, settings)


def _preset(shapes: Shapes, given: str | None) -> str:
    def has(pattern: str) -> bool:
        return any(re.search(pattern, name) for name in shapes)

    family = "vflow" if has("^(q_context_proc|context_proc_1)/") else "flowpp"
    data = "cifar10" if has("/proj_in/") else "imagenet32" if has("/V$") else "imagenet64"
    fitting = [name for name in presets() if name.startswith(f"{family}-{data}")]
    if given is None and len(fitting) > 1:
        raise FlowsError(f"it cannot say how many bits it models: add --model {' or --model '.join(fitting)}")
    if given is not None and given not in presets():
        raise unknown("model", given, fitting)
    if given is not None and given not in fitting:
        raise FlowsError(f"its variables are those of {' or '.join(fitting)}, not of --model {given}")
    return given or fitting[0]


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
