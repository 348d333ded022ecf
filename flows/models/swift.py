"""swift: this project's own design, for the best bits/dim per CPU-minute."""

from flows.bijections.base import Bijection, Chain, Parallel
from flows.bijections.coupling import Conditional
from flows.bijections.linear import Norm
from flows.bijections.partitions import Channels, Merge
from flows.bijections.wavefront import PixelAutoregressive
from flows.models.densities import StandardLogistic
from flows.models.flowpp import small_lifts
from flows.models.parts import Parts
from flows.models.spec import ModelSpec


def construct(spec: ModelSpec) -> Parts:
    """One autoregressive layer on the raw values. With a logistic base, it leaks no probability."""
    assert spec.filters and spec.blocks and spec.components
    flow: Bijection = PixelAutoregressive(
        spec.levels, spec.filters, spec.blocks, spec.components, spec.dropout_p or 0.0
    )
    if spec.extra_dims:  # the pixels are modelled given the extra channels
        flow = Chain(
            split=Channels(spec.shape[-1]),
            extra=Parallel([Chain(), Norm(per_channel=True)]),
            pixels=Conditional(flow),
            merge=Merge(Channels()),
        )
    dequant_flow, posterior_flow = small_lifts(spec)
    return Parts(dequant_flow, flow, posterior_flow, preprocess=Chain(), base=StandardLogistic())
