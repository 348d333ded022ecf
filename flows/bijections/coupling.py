"""Coupling = partition × conditioner × elementwise map (Dinh et al. 2017, arXiv 1605.08803)."""

import math
from collections.abc import Callable
from typing import Any

from flows.backend import tf
from flows.bijections.base import Bijection, Chain, Context, Result, Shapes, Value, total
from flows.bijections.partitions import Merge, Partition
from flows.nn.module import Module, Shape
from flows.nn.products import transposed
from flows.nn.reuse import reusable

Conditioner = Callable[[Shape, int, Shape | None], Any]
"""Makes a network from (input shape, output channels, context shape): a module called as (x, context)."""


class Elementwise(Module):
    """An increasing map of each element, set by `count` numbers of its own.

    Subclasses work on flat tensors, x [M] and h [count, M], and return the value and its log-slope [M].
    """

    count: int

    def apply(self, x: tf.Tensor, h: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        raise NotImplementedError

    def undo(self, y: tf.Tensor, h: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        raise NotImplementedError

    def forward(self, x: tf.Tensor, h: tf.Tensor) -> Result:
        """x [N, ..., C] and h [N, ..., C · count], read as [C, count]."""
        return self._on_rows(self._forward, x, h)

    def inverse(self, y: tf.Tensor, h: tf.Tensor) -> Result:
        return self._on_rows(self._inverse, y, h)

    def _on_rows(self, method: Callable[..., Result], x: tf.Tensor, h: tf.Tensor) -> Result:
        size = math.prod(x.shape[1:])  # as plain rows, halves of any shape share one program
        y, logdet = method(tf.reshape(x, [-1, size]), tf.reshape(h, [-1, size, self.count]))
        return tf.reshape(y, [-1, *x.shape[1:]]), logdet

    @reusable
    def _forward(self, x: tf.Tensor, h: tf.Tensor) -> Result:
        return self._on_flat(self.apply, x, h)

    @reusable
    def _inverse(self, y: tf.Tensor, h: tf.Tensor) -> Result:
        return self._on_flat(self.undo, y, h)

    def _on_flat(self, function: Callable[..., Result], x: tf.Tensor, h: tf.Tensor) -> Result:
        y, log_slope = function(tf.reshape(x, [-1]), transposed(tf.reshape(h, [-1, self.count])))
        return tf.reshape(y, [-1, x.shape[1]]), total(tf.reshape(log_slope, [-1, x.shape[1]]))


class Affine(Elementwise):
    """y = exp(tanh s) x + t."""

    count = 2

    def apply(self, x: tf.Tensor, h: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        log_scale, shift = tf.unstack(h)
        log_scale = tf.tanh(log_scale)
        return tf.exp(log_scale) * x + shift, log_scale

    def undo(self, y: tf.Tensor, h: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        log_scale, shift = tf.unstack(h)
        log_scale = tf.tanh(log_scale)
        return (y - shift) * tf.exp(-log_scale), -log_scale


class Coupling(Bijection):
    """[a, b] to [a, map(b; network(a, context))]. The Jacobian is triangular, whatever the network."""

    def __init__(self, conditioner: Conditioner, elementwise: Elementwise) -> None:
        super().__init__()
        self.conditioner, self.elementwise = conditioner, elementwise

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        a, b = shape
        self.network = self.child("net", self.conditioner(a, b[-1] * self.elementwise.count, context))
        self.child("map", self.elementwise)
        return shape

    def forward(self, x: Value, context: Context = None) -> Result:
        a, b = x
        b, logdet = self.elementwise.forward(b, self.network(a, context))
        return [a, b], logdet

    def inverse(self, y: Value, context: Context = None) -> Result:
        a, b = y
        b, logdet = self.elementwise.inverse(b, self.network(a, context))
        return [a, b], logdet


class Conditional(Bijection):
    """[a, b] to [bijection(a; context = b), b]: a coupling whose map is a whole bijection."""

    def __init__(self, bijection: Bijection) -> None:
        super().__init__()
        self.bijection = self.child("given", bijection)

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        return [self.bijection.build(*shape), shape[1]]

    def forward(self, x: Value, context: Context = None) -> Result:
        a, logdet = self.bijection.forward(*x)
        return [a, x[1]], logdet

    def inverse(self, y: Value, context: Context = None) -> Result:
        a, logdet = self.bijection.inverse(*y)
        return [a, y[1]], logdet


def stage(partition: Callable[[], Partition], steps: list[Bijection]) -> Chain:
    """Split, run `steps` on the pair, and merge the pair as it then stands."""
    named = {f"step{number}": step for number, step in enumerate(steps)}
    return Chain([partition()], **named, merge=Merge(partition()))
