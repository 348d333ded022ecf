"""Glow (Kingma and Dhariwal 2018, arXiv 1807.03039).

At each scale: a squeeze, then steps of actnorm, a 1×1 convolution and a channel coupling; then half of the
channels leave.
"""

import dataclasses

from flows.bijections.base import Bijection, Chain, CompiledChain, Parallel
from flows.bijections.coupling import Coupling
from flows.bijections.linear import Norm, PointwiseLU
from flows.bijections.partitions import Channels, Merge, Squeeze
from flows.bijections.pixels import Rescale
from flows.families import common
from flows.models.parts import Parts
from flows.models.registry import Preset
from flows.models.spec import ModelSpec
from flows.nn.convolutional import ConvStyle


def construct(spec: ModelSpec) -> Parts:
    assert spec.filters and spec.blocks
    style = ConvStyle(spec.filters, spec.blocks, dropout_p=spec.dropout_p or 0.0)

    def step() -> Bijection:
        return CompiledChain(
            norm=Norm(per_channel=True),
            pointwise=PointwiseLU(),
            split=Channels(),
            coupling=Coupling(common.conditioner(spec, style), common.elementwise(spec)),
            merge=Merge(Channels()),
        )

    def scales(left: int) -> Chain:
        assert spec.steps_per_level
        steps = Chain(step() for _ in range(spec.steps_per_level))
        if left == 1:
            return Chain(squeeze=Squeeze(), steps=steps)
        return Chain(
            squeeze=Squeeze(),
            steps=steps,
            split=Channels(),
            prior=Coupling(dataclasses.replace(style, blocks=0), common.elementwise(spec)),
            coarser=Parallel([scales(left - 1), Chain()]),
        )

    dequant_flow, posterior_flow = common.small_lifts(spec)
    return Parts(dequant_flow, scales(common.scales(spec)), posterior_flow, preprocess=Rescale(spec.levels))


_SETTINGS = common.settings(
    filters=512, blocks=1, steps_per_level=32, scales=3, coupling="affine", components=8
)
PRESETS = {"glow": Preset(construct, "Glow", _SETTINGS, common.CLASSIC_RECIPE | dict(optimizer="adamax"))}
