"""The names that the Flow++ and VFlow programs give to our parameters."""

import collections
import re

from flows.bijections.coupling import Coupling
from flows.models.graphs import ModelGraphs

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
