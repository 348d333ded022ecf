"""RealNVP (Dinh et al. 2017, arXiv 1605.08803) and Glow (Kingma and Dhariwal 2018, arXiv 1807.03039).

Both work at several resolutions, and after each send half of the channels straight to the latent.
"""

import dataclasses

from flows.bijections.base import Bijection, Chain, CompiledChain, Parallel
from flows.bijections.coupling import Coupling, stage
from flows.bijections.linear import Norm, PointwiseLU
from flows.bijections.partitions import Channels, Merge, Squeeze, Swap
from flows.bijections.pixels import Rescale
from flows.models.flowpp import SPLITS, elementwise, small_lifts
from flows.models.parts import Parts
from flows.models.spec import ModelSpec
from flows.nn.convolutional import ConvStyle


def realnvp(spec: ModelSpec) -> Parts:
    """Each scale: checkerboard couplings, a squeeze, channel couplings. Actnorm stands in for batch norm."""
    assert spec.steps_per_level
    count = spec.steps_per_level

    def steps(style: ConvStyle, count: int) -> list[Bijection]:
        return [
            CompiledChain(
                norm=Parallel([Norm(per_channel=True), Norm(per_channel=True)]),
                coupling=Coupling(style, elementwise(spec)),
                swap=Swap(),
            )
            for _ in range(count)
        ]

    def scales(style: ConvStyle, left: int) -> Chain:
        if left == 1:
            return Chain(pixels=stage(SPLITS[spec.split], steps(style, count + 1)))
        wider = dataclasses.replace(style, filters=2 * style.filters)
        return Chain(
            pixels=stage(SPLITS[spec.split], steps(style, count)),
            squeeze=Squeeze(),
            channels=stage(Channels, steps(wider, count)),
            split=Channels(),
            coarser=Parallel([scales(wider, left - 1), Chain()]),
        )

    dequant_flow, posterior_flow = small_lifts(spec)
    return Parts(dequant_flow, scales(_style(spec, residual=True), _scales(spec)), posterior_flow)


def glow(spec: ModelSpec) -> Parts:
    """Each scale: a squeeze, then steps of actnorm, an LU 1×1 convolution and a channel coupling."""
    style = _style(spec, residual=False)

    def step() -> Bijection:
        return CompiledChain(
            norm=Norm(per_channel=True),
            pointwise=PointwiseLU(),
            split=Channels(),
            coupling=Coupling(style, elementwise(spec)),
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
            prior=Coupling(
                dataclasses.replace(style, blocks=0), elementwise(spec)
            ),  # of the half that leaves
            coarser=Parallel([scales(left - 1), Chain()]),
        )

    dequant_flow, posterior_flow = small_lifts(spec)
    return Parts(dequant_flow, scales(_scales(spec)), posterior_flow, preprocess=Rescale(spec.levels))


def _style(spec: ModelSpec, residual: bool) -> ConvStyle:
    assert spec.filters and spec.blocks
    return ConvStyle(spec.filters, spec.blocks, residual, spec.dropout_p or 0.0)


def _scales(spec: ModelSpec) -> int:
    """As many as were asked for, and as often as the image can be halved."""
    assert spec.scales
    height, width, _ = spec.shape
    return max((n for n in range(1, spec.scales + 1) if height % 2**n == width % 2**n == 0), default=1)
