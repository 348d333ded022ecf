"""A model as pure TensorFlow functions of a flat weight vector."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from flows import backend
from flows.backend import tf
from flows.errors import FlowsError, unknown
from flows.models.bound import Forward, build_forward, build_inverse
from flows.models.parts import Parts
from flows.models.registry import Constructor, find_preset, presets
from flows.models.spec import ModelSpec
from flows.nn import scope
from flows.nn.layout import Layout, bind

PRECISIONS = ("float32", "float64", "bfloat16", "float16")
MAX_PARAMETERS = 2**31 - 1  # the flat vector is split with 32-bit sizes
# Pixels × filters in a micro-batch, by what XLA compiles: few enough to stay near a core's cache, and enough
# to spread the cost of calling each program.
CPU_TILES = {"none": 2**16, "whole": 2**17, "blocks": 2**18}
GPU_TILE = 2**23


class ModelGraphs:
    """The functions of the model that `spec` describes, with no weights of their own.

    In bfloat16 and float16 only the networks' products are narrow; all else is float32.
    """

    def __init__(
        self, spec: ModelSpec, flow_constructor: Constructor | None = None, precision: str = "float32"
    ) -> None:
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        if flow_constructor is None and spec.name not in presets():
            raise FlowsError(
                f"this model was made by {spec.name!r}, and a checkpoint never imports code: name the "
                "constructor again, with --model module:function or flow_constructor="
            )
        backend.configure()
        self.spec, self.precision = spec, precision
        self.shape, self.levels, self.dims = spec.shape, spec.levels, math.prod(spec.shape)
        self.dtype = tf.float64 if precision == "float64" else tf.float32
        self.parts = Parts.of((flow_constructor or find_preset(spec.name))(spec))
        self.parts.build(self.shape, self.levels)
        self.noise_shapes, self.latent_size = self.parts.noise_shapes, self.parts.latent_size
        self.layout = Layout(self.parts)
        if self.layout.size > MAX_PARAMETERS:
            raise FlowsError(
                f"{self.layout.size:,} parameters are past the limit of {MAX_PARAMETERS:,}: "
                "lower --filters or --blocks"
            )
        self.xla = self.parts.xla
        self.one_program = self.xla == "whole"
        tile = GPU_TILE if backend.on_gpu() else CPU_TILES[self.xla]
        self.micro_batch = max(1, min(256, tile // (self.shape[0] * self.shape[1] * (spec.filters or 32))))
        self._programs: dict[Any, Any] = {}

    @contextlib.contextmanager
    def bound_to(self, weights: tf.Tensor) -> Iterator[None]:
        """Inside this block the parts run on `weights`. In a graph, their units are compiled."""
        narrow = self.precision in ("bfloat16", "float16") and weights.dtype == tf.float32
        inline = self.xla != "blocks" or tf.executing_eagerly()
        with (
            bind(self.parts, weights),
            scope.using(
                network_dtype=tf.as_dtype(self.precision) if narrow else None,
                programs=None if inline else self._programs,
            ),
        ):
            yield

    def forward(self, weights: tf.Tensor, levels: Any, noise: Sequence[Any], **options: Any) -> Forward:
        """`build_forward` on `weights`, in their type. `options` override its other arguments."""
        with self.bound_to(weights):
            return self._build_forward(x=levels, noise=noise, dtype=weights.dtype, **options)

    def generate(self, weights: tf.Tensor, latents: tf.Tensor) -> tf.Tensor:
        """Latents [N, latent_size] to int32 pixels in [0, levels)."""
        with self.bound_to(weights):
            return build_inverse(self.parts, self.parts.unflatten(tf.cast(latents, weights.dtype)))

    def _build_forward(self, **arguments: Any) -> Forward:
        names = ("dequant_flow", "flow", "posterior_flow", "preprocess", "base", "levels")
        return build_forward(**({name: getattr(self.parts, name) for name in names} | arguments))
