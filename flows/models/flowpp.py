"""Flow++ (Ho et al. 2019, arXiv 1902.00275) and VFlow (Chen et al. 2020, arXiv 2002.09741).

The published programs differ only in the settings of the table below.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from flows.bijections.base import Bijection, Chain, Parallel
from flows.bijections.coupling import Affine, Coupling, Elementwise, stage
from flows.bijections.linear import Norm, Pointwise
from flows.bijections.mixture import LogisticMixture
from flows.bijections.partitions import Channels, Checkerboard, Partition, Squeeze, Stripes, Swap
from flows.bijections.spline import Spline
from flows.models.lifts import FlowLift, GaussianLift, Lift, UniformLift
from flows.models.spec import ModelSpec
from flows.nn.gated import ContextNetwork, GatedStyle

SPLITS: dict[Any, Callable[[], Partition]] = {
    "stripes": Stripes,
    "checkerboard": Checkerboard,
    None: Stripes,
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """M is the main flow, D the dequantizer and Q the posterior of the extra channels.

    In a plan, "S4" is a stripes stage of 4 steps, "C2" a channels stage of 2, and "/" a squeeze.
    """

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


def _context(blocks: int, filters: int = 32, **style: Any) -> GatedStyle:
    return GatedStyle(filters, blocks, gate_kernel=3, **({"attention": False} | style))


_replace = dataclasses.replace
_CIFAR = Architecture("S4 / C2 S3", "S4", 2, 3, _context(3, layer_norm=False), "MDQ")
_IMAGENET32 = Architecture(
    "S4 S3 / C3 S3", "S4 S4", 8, 8, _context(8, attention=True), weight_norm=True, final_celu=True
)
_IMAGENET64 = Architecture(
    "/ S4 / C2 S2 / C2 S2", "S4", 5, 5, _context(5), lift_attention=False, final_celu=True
)
TINY = Architecture(
    "S2 / C2", "S2", 1, 1, _context(1, 8, layer_norm=False), "M", lift_attention=False, attention_up_to=256
)
ARCHITECTURES = {
    "flowpp-tiny": TINY,
    "vflow-tiny": _replace(TINY, vflow=True),
    "flowpp-cifar10": _CIFAR,
    "flowpp-imagenet32": _IMAGENET32,
    "flowpp-imagenet64": _IMAGENET64,
    "flowpp-imagenet64-5bit": _IMAGENET64,
    "vflow-cifar10": _replace(_CIFAR, main_plan="S2 C2 / S2 C3", vflow=True),
    "vflow-imagenet32": _replace(_IMAGENET32, pointwise_in="M", vflow=True),
    "vflow-imagenet64": _replace(_IMAGENET64, pointwise_in="M", vflow=True),
}


def construct(spec: ModelSpec) -> tuple[Lift, Bijection, Lift | None]:
    architecture = ARCHITECTURES[spec.name]
    dequant_flow, posterior_flow = _lifts(spec, architecture)
    return dequant_flow, _flow(spec, architecture, "M"), posterior_flow


def small_lifts(spec: ModelSpec) -> tuple[Lift, Lift | None]:
    """The dequantizer and posterior that `spec` asks for, at flowpp-tiny's size, for the other families."""
    return _lifts(_replace(spec, filters=16, components=4, coupling="mixture", split="stripes"), TINY)


def elementwise(spec: ModelSpec, margin: float = 0.0) -> Elementwise:
    if spec.coupling == "affine":
        return Affine()
    assert spec.components
    return Spline(spec.components) if spec.coupling == "spline" else LogisticMixture(spec.components, margin)


def _lifts(spec: ModelSpec, architecture: Architecture) -> tuple[Lift, Lift | None]:
    context = functools.partial(ContextNetwork, _adapted(architecture.context, spec, architecture))
    dequant_flow: Lift = UniformLift()
    if spec.dequantizer == "variational":
        dequant_flow = FlowLift(_flow(spec, architecture, "D"), context)
    if not spec.extra_dims:
        return dequant_flow, None
    if spec.posterior == "gaussian":
        return dequant_flow, GaussianLift(_style(spec, architecture, "Q"), spec.extra_dims)
    return dequant_flow, FlowLift(_flow(spec, architecture, "Q"), context, spec.extra_dims)


def _adapted(style: GatedStyle, spec: ModelSpec, architecture: Architecture) -> GatedStyle:
    return _replace(
        style,
        attention=style.attention and bool(spec.attention),
        weight_norm=architecture.weight_norm,
        dropout_p=spec.dropout_p or 0.0,
    )


def _style(spec: ModelSpec, architecture: Architecture, role: str) -> GatedStyle:
    blocks = {"M": spec.blocks, "D": architecture.dequant_blocks, "Q": architecture.posterior_blocks}[role]
    assert spec.filters and blocks
    attention = role == "M" or architecture.lift_attention
    style = GatedStyle(spec.filters, blocks, attention, final_celu=architecture.final_celu)
    return _adapted(style, spec, architecture)


def _flow(spec: ModelSpec, architecture: Architecture, role: str) -> Chain:
    style = _style(spec, architecture, role)
    margin, noise = (0.05, 0.01) if architecture.vflow else (0.0, 0.001)

    def conditioner(shape: tuple[int, ...], outputs: int, context: tuple[int, ...] | None) -> Any:
        attention = style.attention and shape[0] * shape[1] <= architecture.attention_up_to
        return _replace(style, attention=attention)(shape, outputs, context)

    def step() -> Bijection:
        parts: dict[str, Bijection] = {"norm": Parallel([Norm(), Norm()])}
        if role in architecture.pointwise_in:
            parts["pointwise"] = Parallel([Pointwise(noise), Pointwise(noise)])
        return Chain((), **parts, coupling=Coupling(conditioner, elementwise(spec, margin)), swap=Swap())

    def part(word: str) -> Bijection:
        if word == "/":
            return Squeeze()
        return stage(
            SPLITS[spec.split] if word[0] == "S" else Channels, [step() for _ in range(int(word[1:]))]
        )

    return Chain(map(part, (architecture.main_plan if role == "M" else architecture.lift_plan).split()))
