"""A model with weights: NumPy arrays in, NumPy arrays out."""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flows import seeds
from flows.backend import tf
from flows.errors import FlowsError
from flows.models import sums
from flows.models.batching import Graph, map_rows
from flows.models.bound import Terms, check_noise, dequant_context, draw_noise
from flows.models.graphs import ModelGraphs
from flows.models.lifts import UniformLift
from flows.models.registry import Constructor
from flows.models.spec import ModelSpec

IMAGES_AT_ONCE = 64  # whose contexts are held in memory together
DRAWS_AT_ONCE = 64


class Model(ModelGraphs):
    """A density model of images. `flows.load` gives one with trained weights.

    *Images* are 8-bit, as in the files. *Levels* are pixels as the model sees them, in [0, 2^bits).
    """

    def __init__(
        self, spec: ModelSpec, flow_constructor: Constructor | None = None, precision: str = "float32"
    ) -> None:
        super().__init__(spec, flow_constructor, precision)
        self._weights: tf.Tensor | None = None
        self._context = Graph(self._context_graph, self.one_program)
        self._terms = Graph(self._terms_graph, self.one_program)
        self._encode = Graph(self._encode_graph, self.one_program)
        self._generate = Graph(self.generate, self.one_program)

    @property
    def weights(self) -> tf.Tensor:
        """All parameters as one vector; `layout` says where each lies."""
        if self._weights is None:
            raise FlowsError("the model has no weights yet: initialize it, or load a checkpoint")
        return self._weights

    def set_weights(self, weights: Any) -> None:
        if tuple(weights.shape) != (self.layout.size,):
            raise FlowsError(f"the model has {self.layout.size} weights, not {tuple(weights.shape)}")
        self._weights = tf.cast(tf.convert_to_tensor(weights), self.dtype)
        for path, parameter in self.parts.parameters().items():
            parameter.stored = functools.partial(self._parameter, path)

    def _parameter(self, path: str) -> tf.Tensor:
        return tf.reshape(self.weights[self.layout.slices[path]], self.layout.shapes[path])

    def weights_hash(self) -> str:
        """SHA-256 of the weights as little-endian float32, in the layout's order."""
        return hashlib.sha256(np.ascontiguousarray(self.weights, "<f4").data).hexdigest()

    def initialize(self, levels: Any, seed: seeds.Seed = 0) -> None:
        """Draw the weights, and fit their scales and shifts to this batch in one pass."""
        self._build_forward(x=self._checked(levels, self.levels), init=True, seed=seed, dtype=self.dtype)
        values = [tf.reshape(p.value, [-1]) for p in self.parts.parameters().values()]
        self.set_weights(tf.concat([tf.zeros([0], self.dtype), *values], 0))

    def to_levels(self, images: Any) -> np.ndarray:
        return self._checked(images, 256) // np.uint8(256 // self.levels)

    def to_pixels(self, levels: np.ndarray) -> np.ndarray:
        return (np.asarray(levels, np.int32) * (256 // self.levels)).astype(np.uint8)

    def _checked(self, pixels: Any, limit: int) -> np.ndarray:
        pixels = np.asarray(pixels)
        if pixels.shape[1:] != self.shape:
            raise FlowsError(f"the model takes arrays [N, {str(self.shape)[1:-1]}], not {list(pixels.shape)}")
        if pixels.dtype.kind not in "uif" or (pixels.dtype.kind == "f" and (pixels != pixels.round()).any()):
            raise FlowsError(f"pixels must be whole numbers from 0 to {limit - 1}; these are {pixels.dtype}")
        if pixels.size and (pixels.min() < 0 or pixels.max() >= limit):
            raise FlowsError(
                f"pixels must lie in [0, {limit}), not [{pixels.min()}, {pixels.max()}]; "
                "`to_levels` reduces 8-bit images to a model's levels"
            )
        return pixels.astype(np.uint8, copy=False)

    def log_weight(self, levels: Any, noise: Sequence[Any] | None = None, seed: int = 0) -> np.ndarray:
        """log w [N] in nats: for `noise` (standard normal, an array per lift), or draw 0 of `seed`."""
        levels = self._checked(levels, self.levels)
        if noise is None or not len(levels):
            return self.draw_terms(levels, np.arange(len(levels)), range(1), seed).log_weight[:, 0]
        arrays = [np.asarray(item, self.dtype.as_numpy_dtype) for item in noise if item is not None]
        check_noise(arrays, self.noise_shapes)
        if any(len(array) != len(levels) for array in arrays):
            raise FlowsError(f"noise must have a row for each of the {len(levels)} images")
        return self._score(levels, np.arange(len(levels)), lambda rows: [a[rows] for a in arrays]).sum(0)

    def draw_terms(self, levels: Any, indices: Any, draws: range, seed: int) -> Terms:
        """The terms of log w, float64 [N, len(draws)]. Noise is keyed by seed, index and draw number."""
        levels = self._checked(levels, self.levels)
        terms = np.empty((3, len(levels), len(draws)))
        for start in range(0, len(levels) if draws else 0, IMAGES_AT_ONCE):
            part = slice(start, start + IMAGES_AT_ONCE)
            terms[:, part] = self._draw_terms(levels[part], indices[part], draws, seed)
        return Terms(*terms)

    def _draw_terms(self, levels: np.ndarray, indices: Any, draws: range, seed: int) -> np.ndarray:
        def noise(pairs: np.ndarray) -> list[np.ndarray]:
            keys = [(indices[pair // len(draws)], draws[pair % len(draws)]) for pair in pairs]
            arrays = draw_noise(self.noise_shapes, seed, "draw", keys)
            return [array.astype(self.dtype.as_numpy_dtype, copy=False) for array in arrays]

        owners = np.repeat(np.arange(len(levels)), len(draws))
        return self._score(levels, owners, noise).reshape(3, len(levels), len(draws))

    def _score(self, levels: np.ndarray, owners: np.ndarray, noise: Any) -> np.ndarray:
        """Terms [3, len(owners)]: row r scores image owners[r] with `noise(r)`. Each context runs once."""
        weights, size = self.weights, self.micro_batch
        contexts = np.empty((len(levels), 0), np.float32)
        if not isinstance(self.parts.dequant_flow, UniformLift):
            (contexts,) = map_rows(lambda rows: self._context(weights, levels[rows]), len(levels), size)

        def run(rows: np.ndarray) -> Any:
            return self._terms(weights, levels[owners[rows]], contexts[owners[rows]], *noise(rows))

        return np.array(map_rows(run, len(owners), size), np.float64)

    def _context_graph(self, weights: tf.Tensor, levels: tf.Tensor) -> list[tf.Tensor]:
        with self.bound_to(weights):
            context = dequant_context(self.parts, tf.cast(levels, weights.dtype))
        return [tf.zeros([levels.shape[0], 0]) if context is None else context]

    def _terms_graph(self, weights: tf.Tensor, levels: tf.Tensor, context: tf.Tensor, *noise: Any) -> Terms:
        return self.forward(
            weights, levels, noise, context=context if context.shape[1:] != [0] else None
        ).terms

    def bits_per_dim(self, images: Any, iw_samples: int = 1024, seed: int = 0) -> np.ndarray:
        """The importance-weighted bound of each 8-bit image, [N], in bits per pixel and channel."""
        if iw_samples < 1:
            raise FlowsError(f"iw_samples must be at least 1, not {iw_samples}")
        levels = self.to_levels(images)
        records = sums.no_draws(len(levels))
        for start in range(0, iw_samples, DRAWS_AT_ONCE):
            draws = range(start, min(start + DRAWS_AT_ONCE, iw_samples))
            records = sums.add_draws(records, self.draw_terms(levels, np.arange(len(levels)), draws, seed))[
                :, -1
            ]
        return sums.bound(records, self.dims)

    def base_noise(self, numbers: Any, seed: int) -> np.ndarray:
        """The latent [N, latent_size] of each sample number, at temperature 1."""
        rows = [self.parts.base.draw(seeds.generator(seed, "sample", n), self.latent_size) for n in numbers]
        return np.array(rows, self.dtype.as_numpy_dtype).reshape(-1, self.latent_size)

    def sample(self, count: int, temperature: float = 1.0, seed: int = 0, start: int = 0) -> np.ndarray:
        """8-bit images [count, H, W, C], numbered from `start`. The temperature multiplies the latent."""
        if count < 0 or not 0 <= temperature < math.inf:
            raise FlowsError(f"count and temperature must not be negative: got {count} and {temperature}")
        return self._images(
            self.weights, count, lambda rows: float(temperature) * self.base_noise(start + rows, seed)
        )

    def encode(self, images: Any, seed: int = 0, start: int = 0) -> np.ndarray:
        """Every latent of each 8-bit image, float64 [N, latent_size], at the centre of each pixel's bin.

        Extra channels are drawn from `seed`, for images numbered from `start`. `decode` gives the pixels
        back; both work in float64, because float32 loses them where a coupling saturates.
        """
        levels, weights = self.to_levels(images), tf.cast(self.weights, tf.float64)
        if not len(levels):
            return np.empty((0, self.latent_size))

        def run(rows: np.ndarray) -> Any:
            noise = draw_noise(self.noise_shapes, seed, "draw", [(start + row, 0) for row in rows])
            return self._encode(weights, levels[rows], *noise)

        return map_rows(run, len(levels), self.micro_batch)[0]

    def _encode_graph(self, weights: tf.Tensor, levels: tf.Tensor, *noise: tf.Tensor) -> list[tf.Tensor]:
        centre = [tf.zeros_like(noise[0]), *noise[1:]]  # Φ(0) = 1/2
        return [self.parts.flatten(self.forward(weights, levels, centre, dequant_flow=UniformLift()).latent)]

    def decode(self, latents: Any) -> np.ndarray:
        """The 8-bit images [N, H, W, C] of latents [N, latent_size]."""
        latents = np.asarray(latents, np.float64)
        if latents.shape[1:] != (self.latent_size,) or not np.isfinite(latents).all():
            raise FlowsError(f"latents must be finite and [N, {self.latent_size}]; got {list(latents.shape)}")
        return self._images(tf.cast(self.weights, tf.float64), len(latents), lambda rows: latents[rows])

    def _images(self, weights: tf.Tensor, count: int, latents: Any) -> np.ndarray:
        if not count:
            return np.empty((0, *self.shape), np.uint8)
        (levels,) = map_rows(lambda rows: [self._generate(weights, latents(rows))], count, self.micro_batch)
        return self.to_pixels(levels)

    def first_non_finite(self, levels: Any, seed: seeds.Seed, step: int, positions: Any) -> str | None:
        """The path of the first layer that goes non-finite on this training batch, if any does."""
        from flows.models.debugging import first_non_finite

        return first_non_finite(self, self.weights, levels, seed, step, positions)
