"""RealNVP (Dinh et al. 2017, arXiv 1605.08803), with actnorm in place of batch norm.

At each scale: checkerboard couplings, a squeeze, channel couplings; then half of the channels leave.
"""

import dataclasses

from flows.bijections.base import Bijection, Chain, CompiledChain, Parallel
from flows.bijections.coupling import stage
from flows.bijections.linear import Norm
from flows.bijections.partitions import Channels, Squeeze, Swap
from flows.density.parts import Parts
from flows.density.spec import ModelSpec
from flows.families import common
from flows.families.preset import Preset
from flows.nn.convolutional import ConvStyle


def construct(spec: ModelSpec) -> Parts:
    assert spec.filters and spec.blocks and spec.steps_per_level
    count = spec.steps_per_level

    def steps(style: ConvStyle, count: int) -> list[Bijection]:
        return [
            CompiledChain(
                norm=Parallel([Norm(per_channel=True), Norm(per_channel=True)]),
                coupling=common.build_coupling(spec, style),
                swap=Swap(),
            )
            for _ in range(count)
        ]

    def scales(style: ConvStyle, left: int) -> Chain:
        if left == 1:
            return Chain(pixels=stage(common.partition(spec), steps(style, count + 1)))
        wider = dataclasses.replace(style, filters=2 * style.filters)
        return Chain(
            pixels=stage(common.partition(spec), steps(style, count)),
            squeeze=Squeeze(),
            channels=stage(Channels, steps(wider, count)),
            split=Channels(),
            coarser=Parallel([scales(wider, left - 1), Chain()]),
        )

    style = ConvStyle(spec.filters, spec.blocks, residual=True, dropout_p=spec.dropout_p or 0.0)
    dequant_flow, posterior_flow = common.build_lifts(spec)
    return Parts(dequant_flow, scales(style, common.scales(spec)), posterior_flow)


_SETTINGS = common.settings(
    filters=64, blocks=8, steps_per_level=3, scales=2, split="checkerboard", coupling="affine", components=8
)
PRESETS = {"realnvp": Preset(construct, "RealNVP", _SETTINGS, common.CLASSIC_RECIPE)}
