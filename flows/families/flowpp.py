"""Flow++ (Ho et al. 2019, arXiv 1902.00275) and VFlow (Chen et al. 2020, arXiv 2002.09741).

M is the main flow, D the dequantizer, and Q the posterior of VFlow's extra channels. All three are stages of
mixture couplings. The published programs differ only in the tables at the end of this file.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

from flows.bijections.base import Bijection, Chain
from flows.bijections.coupling import stage
from flows.bijections.partitions import Channels, Squeeze
from flows.density.parts import Parts, Xla
from flows.density.spec import ModelSpec
from flows.families import common
from flows.families.preset import Preset
from flows.nn.gated import GatedStyle
from flows.nn.module import Module, Shape


@dataclass(frozen=True)
class Architecture:
    """In a plan, "S4" is a stripes stage of 4 steps, "C2" a channels stage of 2, and "/" a squeeze."""

    main_plan: str
    lift_plan: str
    dequant_blocks: int
    posterior_blocks: int
    context: GatedStyle
    pointwise_in: str = ""  # which of M, D and Q have 1×1 convolutions
    lift_attention: bool = True
    attention_up_to: float = float("inf")  # positions
    weight_norm: bool = False
    final_celu: bool = False
    vflow: bool = False  # the bounded link, and more noise in the 1×1 convolutions' init
    xla: Xla = "blocks"


def construct(design: Architecture, spec: ModelSpec) -> Parts:
    margin, noise = (0.05, 0.01) if design.vflow else (0.0, 0.001)

    def adapted(style: GatedStyle) -> GatedStyle:
        attention, dropout_p = style.attention and bool(spec.attention), spec.dropout_p or 0.0
        return replace(style, attention=attention, weight_norm=design.weight_norm, dropout_p=dropout_p)

    def style(role: str) -> GatedStyle:
        blocks = {"M": spec.blocks, "D": design.dequant_blocks, "Q": design.posterior_blocks}[role]
        assert spec.filters and blocks
        attention = role == "M" or design.lift_attention
        return adapted(GatedStyle(spec.filters, blocks, attention, final_celu=design.final_celu))

    def network(role: str, shape: Shape, outputs: int, context: Shape | None) -> Module:
        attention = style(role).attention and shape[0] * shape[1] <= design.attention_up_to
        return replace(style(role), attention=attention)(shape, outputs, context)

    def step(role: str) -> Bijection:
        coupling = common.build_coupling(spec, functools.partial(network, role), margin=margin)
        return common.pair_step(coupling, noise if role in design.pointwise_in else None)

    def part(role: str, word: str) -> Bijection:
        if word == "/":
            return Squeeze()
        split = common.partition(spec) if word[0] == "S" else Channels
        return stage(split, [step(role) for _ in range(int(word[1:]))])

    def flow(role: str) -> Bijection:
        plan = design.main_plan if role == "M" else design.lift_plan
        return Chain(part(role, word) for word in plan.split())

    dequant_flow, posterior_flow = common.lifts_of(spec, flow, adapted(design.context), style("Q"))
    return Parts(dequant_flow, flow("M"), posterior_flow, xla=design.xla)


def _context(blocks: int, filters: int = 32, attention: bool = False, layer_norm: bool = True) -> GatedStyle:
    return GatedStyle(filters, blocks, attention, layer_norm, gate_kernel=3)


def _preset(
    summary: str, design: Architecture, side: int | None, recipe: dict[str, Any], **own: Any
) -> Preset:
    published = dict(dequantizer="variational", coupling="mixture", split="stripes", attention=True)
    settings = common.settings(**published, extra_dims=3 if design.vflow else 0, **own)
    shape = (side, side, 3) if side else None
    return Preset(functools.partial(construct, design), summary, settings, recipe, shape)


CIFAR10 = Architecture("S4 / C2 S3", "S4", 2, 3, _context(3, layer_norm=False), "MDQ")
IMAGENET32 = Architecture(
    "S4 S3 / C3 S3", "S4 S4", 8, 8, _context(8, attention=True), weight_norm=True, final_celu=True
)
IMAGENET64 = Architecture(
    "/ S4 / C2 S2 / C2 S2", "S4", 5, 5, _context(5), lift_attention=False, final_celu=True
)
TINY = Architecture("S2 / C2", "S2", 1, 1, _context(1, 8, layer_norm=False), "M", False, 256, xla="none")

# The authors' recipes. On ImageNet each of their ranks makes 2 passes over the data: 16 epochs on 8 ranks,
# and 12 for Flow++ at 64×64, which ran on 6. On CIFAR-10, 400 epochs is this project's choice.
_AVERAGED: dict[str, Any] = dict(ema_decay=0.999, ema_ramp=False)
_DECAYING = _AVERAGED | dict(lr_schedule="exponential", decay_start=50_000, decay_rate=0.99995, lr_floor=3e-4)
_ON_CIFAR10 = common.epochs(400, 50_000, 64) | dict(warmup_steps=2000)
_ON_32 = _DECAYING | common.epochs(16, common.IMAGENET, 32)
_ON_32 |= dict(lr=1e-3, warmup_steps=5000, ema_decay=0.999222)
_ON_64 = _DECAYING | common.epochs(16, common.IMAGENET, 72) | dict(lr=4e-4, warmup_steps=10_000)
_ON_64 |= dict(lr_pieces=("55000:3e-4", "230000-240000:1e-5", "280000-290000:1e-6"))
_FLOWPP_ON_64 = _ON_64 | common.epochs(12, common.IMAGENET, 72)
_ON_5BIT = _ON_64 | common.epochs(12, common.IMAGENET, 60)
_ON_5BIT |= dict(decay_rate=0.9995, lr_pieces=("110000-130000:1e-5",))

_TINY = dict(filters=16, blocks=1, components=4)
_CIFAR10 = dict(filters=96, blocks=10, components=32, dropout_p=0.2)
_32 = dict(filters=128, blocks=20, components=32)
_64 = dict(filters=96, blocks=16, components=4)

PRESETS = {
    "flowpp-tiny": _preset(
        "a small Flow++ for any even-sized images", TINY, None, common.TINY_RECIPE, **_TINY
    ),
    "vflow-tiny": _preset(
        "a small VFlow for any even-sized images",
        replace(TINY, vflow=True),
        None,
        common.TINY_RECIPE,
        **_TINY,
    ),
    "flowpp-cifar10": _preset(
        "Flow++ for CIFAR-10", CIFAR10, 32, _AVERAGED | _ON_CIFAR10 | dict(init_bs=128, lr=3e-4), **_CIFAR10
    ),
    "flowpp-imagenet32": _preset("Flow++ for ImageNet 32×32", IMAGENET32, 32, _ON_32, **_32),
    "flowpp-imagenet64": _preset("Flow++ for ImageNet 64×64", IMAGENET64, 64, _FLOWPP_ON_64, **_64),
    "flowpp-imagenet64-5bit": _preset(
        "Flow++ for 5-bit ImageNet 64×64", IMAGENET64, 64, _ON_5BIT, **_64, bits=5
    ),
    "vflow-cifar10": _preset(
        "VFlow for CIFAR-10",
        replace(CIFAR10, main_plan="S2 C2 / S2 C3", vflow=True),
        32,
        _DECAYING | _ON_CIFAR10 | dict(lr=1.2e-3, decay_rate=0.99999),
        **_CIFAR10,
    ),
    "vflow-imagenet32": _preset(
        "VFlow for ImageNet 32×32", replace(IMAGENET32, pointwise_in="M", vflow=True), 32, _ON_32, **_32
    ),
    "vflow-imagenet64": _preset(
        "VFlow for ImageNet 64×64", replace(IMAGENET64, pointwise_in="M", vflow=True), 64, _ON_64, **_64
    ),
}
