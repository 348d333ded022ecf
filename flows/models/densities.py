"""Base densities for the latent."""

import math

import numpy as np

from flows.backend import tf
from flows.bijections.base import sum_per_image
from flows.bijections.numerics import log_sigmoid_slope


class Density:
    """A density under which all elements are independent."""

    def log_prob(self, y: tf.Tensor) -> tf.Tensor:
        """[N, ...] to [N], in nats."""
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        raise NotImplementedError


class StandardNormal(Density):
    def log_prob(self, y: tf.Tensor) -> tf.Tensor:
        return -0.5 * sum_per_image(tf.square(y)) - 0.5 * math.log(2 * math.pi) * math.prod(y.shape[1:])

    def draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        return rng.standard_normal(size)


class StandardLogistic(Density):
    def log_prob(self, y: tf.Tensor) -> tf.Tensor:
        return sum_per_image(log_sigmoid_slope(y))

    def draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        return rng.logistic(size=size)
