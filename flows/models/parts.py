"""The pieces of a model, built for one image shape."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from flows.backend import tf
from flows.bijections.base import Bijection, Shapes, Value
from flows.bijections.pixels import Logit, Rescale
from flows.errors import FlowsError
from flows.models.densities import Density, StandardNormal
from flows.models.lifts import GaussianLift, Lift, UniformLift
from flows.nn.module import Module, Shape
from flows.settings import convert

Xla = Literal["blocks", "whole", "none"]


class Parts(Module):
    """What a flow constructor returns when it has more to say than its three flows.

    It unpacks as the plain `(dequant_flow, flow, posterior_flow)`. The defaults are uniform dequantization,
    no augmentation, `Logit(levels)` and a standard normal.

    `exact` says that log w is the log-probability itself, whatever the noise, so that one draw is enough.
    `xla` says what is compiled: each distinct block, the whole of a small model, or nothing, to start soon.
    """

    def __init__(
        self,
        dequant_flow: Lift | None,
        flow: Bijection,
        posterior_flow: Lift | None = None,
        *,
        preprocess: Bijection | None = None,
        base: Density | None = None,
        exact: bool = False,
        xla: Xla = "blocks",
    ) -> None:
        super().__init__()
        for name, part, kind in [
            ("dequant_flow", dequant_flow, Lift | None),
            ("flow", flow, Bijection),
            ("posterior_flow", posterior_flow, Lift | None),
        ]:
            if not isinstance(part, kind):  # type: ignore[arg-type]
                wanted = "Bijection" if kind is Bijection else "Lift or None"
                raise FlowsError(f"{name} must be a {wanted}, not a {type(part).__name__}")
        if isinstance(dequant_flow, GaussianLift):
            raise FlowsError("a dequantizer must stay inside the unit cube, which a GaussianLift does not")
        self.dequant_flow = dequant_flow or UniformLift()
        self.flow, self.posterior_flow = flow, posterior_flow
        self._preprocess, self.base = preprocess, base or StandardNormal()
        self.exact, self.xla = exact, convert("xla", xla, Xla)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.dequant_flow, self.flow, self.posterior_flow))

    @staticmethod
    def of(constructed: Any) -> "Parts":
        if isinstance(constructed, Parts):
            return constructed
        if not isinstance(constructed, tuple | list) or len(constructed) not in (2, 3):
            raise FlowsError("a flow constructor must return (dequant_flow, flow, posterior_flow)")
        return Parts(*constructed)

    def build(
        self, shape: Shape, levels: int, classes: int | None = None, noise_std: float | None = None
    ) -> "Parts":
        self.shape, self.levels, self.noise_std = shape, levels, noise_std
        self.preprocess = Rescale(levels - 1) if noise_std else self._preprocess or Logit(levels)
        if noise_std and (self.exact or self.posterior_flow or type(self.dequant_flow) is not UniformLift):
            raise FlowsError(
                "--noise-std takes the place of the lifts: it needs --dequantizer uniform, --extra-dims 0, "
                "and a model other than swift"
            )
        self.noise_shapes = [self._attach("dequant", self.dequant_flow, shape)]
        if self.noise_shapes[0] != shape:
            raise FlowsError(f"the dequantizer draws {self.noise_shapes[0]}, but the images are {shape}")
        self._attach("preprocess", self.preprocess, shape, None)
        if self.posterior_flow:
            self.noise_shapes.append(self._attach("posterior", self.posterior_flow, shape))
        self.lifted_shape = lifted = (*shape[:-1], sum(noise[-1] for noise in self.noise_shapes))
        self.latent_shape = self._attach("flow", self.flow, lifted, (1, 1, classes) if classes else None)
        self.latent_size = math.prod(lifted)
        return self

    def _attach(self, name: str, part: Any, *inputs: Any) -> Shapes:
        """Adopt `part`, and build it unless an earlier model has, so that it keeps its weights."""
        self.child(name, part)
        if not hasattr(part, "built"):
            part.built = inputs, part.build(*inputs)
        if part.built[0] != inputs:
            raise FlowsError(f"the {name} part was built for shape {part.built[0][0]}, not {inputs[0]}")
        return part.built[1]

    def flatten(self, latent: Value) -> tf.Tensor:
        """All tensors of the latent side by side: [N, latent_size]."""
        return tf.concat([tf.reshape(y, [-1, math.prod(y.shape[1:])]) for y in tf.nest.flatten(latent)], 1)

    def unflatten(self, flat: tf.Tensor) -> Value:
        offset = 0

        def take(shape: Shapes) -> Value:
            nonlocal offset
            if isinstance(shape, list):
                return [take(item) for item in shape]
            start, offset = offset, offset + math.prod(shape)
            return tf.reshape(flat[:, start:offset], [-1, *shape])

        return take(self.latent_shape)
