"""A model's graphs together with one set of weights."""

import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flows import backend, seeds
from flows.backend import tf
from flows.density.bound import build_forward
from flows.errors import FlowsError
from flows.models.batching import fitting, map_rows
from flows.models.debugging import first_non_finite, why_not_finite
from flows.models.graphs import ModelGraphs
from flows.nn import scope

log = logging.getLogger("flows")


class WeightedGraphs(ModelGraphs):
    """Holds the weights, and checks arrays on their way to a graph. `x` is what `space.to_model` returns."""

    _weights: tf.Tensor | None = None

    @property
    def weights(self) -> tf.Tensor:
        """All parameters as one vector; `layout` says where each lies."""
        if self._weights is None:
            raise FlowsError("the model has no weights yet: initialize it, or load a checkpoint")
        return tf.convert_to_tensor(self._weights)

    def set_weights(self, weights: Any) -> None:
        if tuple(weights.shape) != (self.layout.size,):
            raise FlowsError(f"the model has {self.layout.size} weights, not {tuple(weights.shape)}")
        self._weights = tf.cast(tf.convert_to_tensor(weights), self.dtype)
        for path, parameter in self.parts.parameters().items():
            parameter.stored = functools.partial(self._parameter, path)

    def follow(self, weights: tf.Variable) -> None:
        """Use whatever `weights` holds at each call. No copy is kept, which in training would cost memory."""
        self.set_weights(weights)
        self._weights = weights

    def _parameter(self, path: str) -> tf.Tensor:
        return tf.reshape(self.weights[self.layout.slices[path]], self.layout.shapes[path])

    def weights_hash(self) -> str:
        """SHA-256 of the weights as little-endian float32, in the layout's order."""
        return hashlib.sha256(np.ascontiguousarray(self.weights, "<f4").data).hexdigest()

    def initialize(self, x: Any, seed: seeds.Seed = 0, condition: Any = None, labels: Any = None) -> None:
        """Draw the weights, and fit their scales and shifts to this batch in one pass."""
        x = self._checked(x)
        condition = self._either(labels, condition, len(x))

        def run(count: int) -> None:
            with backend.tf32(False), scope.using(plain=self.plain):
                arguments = self.arguments(x[:count], condition[:count], self.dtype)
                build_forward(**arguments, init=True, seed=seed)

        if (count := fitting(run, len(x))[1]) < len(x):
            log.warning("the weights were initialised on %d of the %d images of --init-bs", count, len(x))
        values = [tf.reshape(p.value, [-1]) for p in self.parts.parameters().values()]
        self.set_weights(tf.concat([tf.zeros([0], self.dtype), *values], 0))

    def first_non_finite(
        self, x: Any, seed: seeds.Seed, step: int, positions: Any, condition: Any = None
    ) -> str | None:
        """The path of the first layer that goes non-finite on this training batch, if any does."""
        condition = self.checked_condition(condition, len(x))
        return first_non_finite(self, self.weights, x, condition, seed, step, positions)

    def why_not_finite(self) -> str:
        """The likely cause of a result that is not finite."""
        return why_not_finite(self, self.weights)

    def _checked(self, x: Any) -> np.ndarray:
        x = np.asarray(x)
        if x.shape[1:] != self.shape:
            raise FlowsError(f"the model takes arrays [N, {str(self.shape)[1:-1]}], not {list(x.shape)}")
        return self.space.checked(x)

    def _stored(self, images: Any) -> np.ndarray:
        """8-bit images as they are, even if all are black; any other array as a file of it would be read."""
        images = np.asarray(images)
        is_plain = images.dtype == np.uint8 and images.shape[3:] == self.shape[2:]
        return images if is_plain else self.space.read(images, self.shape[2])

    def _either(self, labels: Any, condition: Any, count: int) -> np.ndarray:
        """The checked condition, from the two keywords by which a public method takes it."""
        if labels is not None and condition is not None:
            raise FlowsError("give labels= or condition=, not both")
        if labels is not None and self.conditioning.is_required:
            raise FlowsError("this model was trained with --condition, not --labels: give condition=")
        return self.checked_condition(condition if labels is None else labels, count)

    def _map(self, run: Callable[[np.ndarray], Sequence[tf.Tensor]], count: int) -> list[np.ndarray]:
        """`map_rows`, at a micro-batch that fits in memory."""
        outputs, self.micro_batch = fitting(lambda size: map_rows(run, count, size), self.micro_batch)
        return outputs
