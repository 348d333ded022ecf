"""From latents to data and back: samples, `encode` and `decode`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flows import backend, seeds
from flows.backend import tf
from flows.density.bound import draw_noise
from flows.density.lifts import UniformLift
from flows.errors import FlowsError
from flows.models.batching import Graph, fitting, map_rows
from flows.models.weights import WeightedGraphs
from flows.settings import Amount, convert

SEQUENCES_AT_ONCE = 32  # a token-by-token inverse reads all its weights for each token, so it wants many rows


class Sampling(WeightedGraphs):
    """The part of `Model` that works with latents."""

    _sequences = SEQUENCES_AT_ONCE

    def base_noise(self, numbers: Any, seed: int) -> np.ndarray:
        """The latent [N, latent_size] of each sample number, at temperature 1."""
        rows = [self.parts.base.draw(seeds.generator(seed, "sample", n), self.latent_size) for n in numbers]
        return np.array(rows, self.dtype.as_numpy_dtype).reshape(-1, self.latent_size)

    def sample(
        self,
        count: int,
        temperature: float = 1.0,
        seed: int = 0,
        start: int = 0,
        labels: Any = None,
        guidance: float = 0.0,
        attention_temperature: float = 1.0,
        condition: Any = None,
    ) -> np.ndarray:
        """Samples [count, H, W, C], numbered from `start`: 8-bit images, or float32 in the data's units.

        The temperature multiplies the latent. `guidance` pushes away from a pass with no label, whose
        attention scores are divided by `attention_temperature`. A model of noisy images denoises its samples.
        """
        if count < 0 or not 0 <= temperature < math.inf:
            raise FlowsError(f"count and temperature must not be negative: got {count} and {temperature}")

        def latents(rows: np.ndarray) -> np.ndarray:
            return float(temperature) * self.base_noise(start + rows, seed)

        is_told = labels is not None or condition is not None
        generate = self._generator(is_told, guidance, attention_temperature, denoise=True)
        return self._generated(generate, self.weights, latents, self._either(labels, condition, count))

    def encode(
        self, images: Any, seed: int = 0, start: int = 0, labels: Any = None, condition: Any = None
    ) -> np.ndarray:
        """Every latent of each image, float64 [N, latent_size]. Pixels are taken at the centre of their bins.

        Extra channels are drawn from `seed`, for images numbered from `start`. `decode` gives the images
        back; both work in float64, because float32 loses them where a coupling saturates.
        """
        self.require_in_one_piece()
        x = self._checked(self.space.to_model(self._stored(images)))
        condition, weights = self._either(labels, condition, len(x)), tf.cast(self.weights, tf.float64)
        graph = self._encode_graph

        def run(rows: np.ndarray) -> Any:
            noise = draw_noise(self.noise_shapes, seed, "draw", [(start + row, 0) for row in rows])
            if self.space.takes_noise:
                noise[0][:] = 0  # Φ(0) = 1/2
            return graph(weights, x[rows], condition[rows], *noise)

        return self._map(run, len(x))[0] if len(x) else np.empty((0, self.latent_size))

    @functools.cached_property
    def _encode_graph(self) -> Graph:
        def latent_of(weights: tf.Tensor, x: tf.Tensor, condition: tf.Tensor, *noise: Any) -> list[tf.Tensor]:
            forward = self.forward(weights, x, noise, condition, dequant_flow=UniformLift())
            return [self.parts.flatten(forward.latent)]

        return self.graph(latent_of)

    def decode(
        self,
        latents: Any,
        labels: Any = None,
        guidance: float = 0.0,
        attention_temperature: float = 1.0,
        denoise: bool = False,
        condition: Any = None,
    ) -> np.ndarray:
        """The images [N, H, W, C] of latents [N, latent_size], in the type that `sample` returns."""
        latents = np.asarray(latents, np.float64)
        if latents.shape[1:] != (self.latent_size,) or not np.isfinite(latents).all():
            raise FlowsError(f"latents must be finite and [N, {self.latent_size}]; got {list(latents.shape)}")
        is_told = labels is not None or condition is not None
        generate = self._generator(is_told, guidance, attention_temperature, denoise)
        condition = self._either(labels, condition, len(latents))
        return self._generated(generate, tf.cast(self.weights, tf.float64), latents.__getitem__, condition)

    @functools.cached_property
    def _is_guided(self) -> bool:
        return any(getattr(member, "is_guided", False) for _, member in self.parts.walk())

    @functools.cached_property
    def _generators(self) -> dict[tuple[float, float, bool], Graph]:
        return {}

    def _generator(self, has_labels: bool, guidance: float, temperature: float, denoise: bool) -> Graph:
        """The graph of `generate` with these options."""
        guidance = convert("--guidance", guidance, Amount)
        if not 0 < temperature < math.inf:
            raise FlowsError(f"--attention-temperature must be above 0, not {temperature}")
        if guidance and not self._is_guided:
            raise FlowsError(f"--guidance is defined for TarFlow, and does not apply to {self.spec.name}")
        if guidance and not (has_labels and self.spec.classes) and temperature == 1:
            raise FlowsError("--guidance needs a --label, or an --attention-temperature other than 1")
        if temperature != 1 and not guidance:
            raise FlowsError("--attention-temperature acts through --guidance: give that too")
        options = guidance, float(temperature), denoise and not self.space.has_score
        if options not in self._generators:
            self._generators[options] = self.graph(lambda w, y, c: self.generate(w, y, c, *options))
        return self._generators[options]

    def _generated(
        self, generate: Graph, weights: tf.Tensor, latents: Callable[[np.ndarray], Any], condition: np.ndarray
    ) -> np.ndarray:
        self.require_in_one_piece()
        if not (count := len(condition)):
            return np.empty((0, *self.shape), self.space.output_dtype)

        def run(rows: np.ndarray) -> Any:
            return [generate(weights, latents(rows), condition[rows])]

        if self._is_guided and self.micro_batch < SEQUENCES_AT_ONCE:
            size = min(self._sequences, math.ceil(count / backend.workers()))
            (values,), fitted = fitting(lambda size: map_rows(run, count, size), size)
            self._sequences = fitted if fitted < size else self._sequences
        else:
            (values,) = self._map(run, count)
        if broken := int((self.space.failed(values) | ~np.isfinite(weights).all()).sum()):
            raise FlowsError(f"{broken} of {count} images are not finite: {self.why_not_finite()}")
        return self.space.from_model(values)
