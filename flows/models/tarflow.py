"""TarFlow (Zhai et al. 2024, arXiv 2412.06329): autoregressive blocks over patches, in alternating order."""

from flows.bijections.autoregressive import TransformerAffine
from flows.bijections.base import Bijection, Chain
from flows.bijections.partitions import Reverse, Squeeze
from flows.bijections.pixels import Rescale
from flows.models.flowpp import small_lifts
from flows.models.parts import Parts
from flows.models.spec import ModelSpec


def construct(spec: ModelSpec) -> Parts:
    assert spec.patch and spec.filters and spec.blocks and spec.steps_per_level
    parts: dict[str, Bijection] = {"patches": Squeeze(spec.patch)}
    for number in range(spec.steps_per_level):
        if number:
            parts[f"reverse{number}"] = Reverse()
        parts[f"block{number}"] = TransformerAffine(spec.filters, spec.blocks, spec.dropout_p or 0.0)
    dequant_flow, posterior_flow = small_lifts(spec)
    return Parts(dequant_flow, Chain((), **parts), posterior_flow, preprocess=Rescale(spec.levels))
