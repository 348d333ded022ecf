"""SOAP: Adam in the eigenbasis of each weight's gradient covariances (Vyas et al. 2024, arXiv 2409.11321).

For a matrix with gradient G, the running means of G Gᵀ and Gᵀ G have eigenvectors Q₁ and Q₂. Adam gets
Q₁ᵀ G Q₂, and its step P is applied as Q₁ P Q₂ᵀ. A convolution's kernel has such a basis for each of its axes.
A vector has none, and neither has an axis that is too long, so there the rule is Adam's.

Adam's two slots are kept in the eigenbasis. When that is renewed, the mean turns with it, and the mean square
goes to the new directions by the squares of their cosines with the old ones.
"""

import collections
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from flows.backend import tf
from flows.nn.layout import Layout
from flows.nn.module import Shape

LONGEST_AXIS = 1024
STEPS_PER_BASIS = 16

Axis = tuple[Shape, int]  # a shape of parameter, and one of its axes
Matrices = dict[Axis, tf.Tensor]  # [parameters of that shape, length, length]


def renews_after(t: int) -> bool:
    """After updates 1, 2, 4 and 8, while the covariances change quickly, and then at a steady pace."""
    return t % STEPS_PER_BASIS == 0 or t & (t - 1) == 0


class Eigenbases:
    """The covariances and bases of the parameters in `weights`. Those of one shape are handled as a stack."""

    def __init__(self, weights: Layout, decay: float) -> None:
        self.weights, self.decay = weights, decay
        self.stacks: dict[Shape, list[str]] = collections.defaultdict(list)
        for path, shape in weights.shapes.items():
            if sum(length > 1 for length in shape) > 1:
                self.stacks[shape].append(path)
        self.axes = [(s, i) for s in self.stacks for i, length in enumerate(s) if 1 < length <= LONGEST_AXIS]
        self.layout = Layout.of({f"{p}/{i}": (s[i], s[i]) for s, i in self.axes for p in self.stacks[s]})
        self.covariances, self.bases = (tf.Variable(tf.zeros([self.layout.size])) for _ in range(2))

    def reset(self) -> None:
        self.covariances.assign(tf.zeros([self.layout.size]))
        self.bases.assign(self.layout.pack({p: np.eye(n) for p, (n, _) in self.layout.shapes.items()}))

    def apply(self, gradient: tf.Tensor, adam: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """`adam`'s step for the flat `gradient`, taken in the eigenbasis. The covariances advance."""
        bases, squares = self._matrices(self.bases), Matrices()

        def forth(axis: Axis, x: tf.Tensor) -> tf.Tensor:
            squares[axis] = tf.matmul(x, x, transpose_b=True)  # turning the other axes has not changed it
            return tf.matmul(x, bases[axis], transpose_a=True)

        step = adam(self._along_axes(gradient, forth))
        self.covariances.assign_add((1 - self.decay) * (self._flat(squares) - self.covariances))
        return self._along_axes(step, lambda axis, x: tf.matmul(x, bases[axis], True, True))

    def renew(self, mean: tf.Variable, square: tf.Variable) -> None:
        """Find the eigenvectors anew, and carry Adam's slots over to them."""
        old, new = self._matrices(self.bases), Matrices()
        for axis, covariance in self._matrices(self.covariances).items():
            new[axis] = tf.linalg.eigh(covariance)[1]
        turn = {axis: tf.matmul(old[axis], new[axis], transpose_a=True) for axis in self.axes}
        mean.assign(self._along_axes(mean, lambda axis, x: tf.matmul(x, turn[axis], True)))
        square.assign(self._along_axes(square, lambda axis, x: tf.matmul(x, turn[axis] ** 2, True)))
        self.bases.assign(self._flat(new))

    def _along_axes(self, flat: tf.Tensor, product: Callable[[Axis, tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """`product` maps a stack [parameters, an axis, the others] to [parameters, the others, that axis]."""
        shapes = self.weights.shapes
        pieces = dict(zip(shapes, tf.split(flat, [math.prod(s) for s in shapes.values()]), strict=True))
        for shape, paths in self.stacks.items():
            x = tf.stack([pieces[path] for path in paths])
            for i, length in enumerate(shape):  # after the last, the axes are back in their order
                x = tf.reshape(x, [len(paths), length, -1])
                x = product((shape, i), x) if (shape, i) in self.axes else tf.linalg.matrix_transpose(x)
            pieces.update(zip(paths, tf.unstack(tf.reshape(x, [len(paths), -1])), strict=True))
        return tf.concat(list(pieces.values()), 0)

    def _shapes(self) -> Iterator[Shape]:
        return ((len(self.stacks[shape]), shape[i], shape[i]) for shape, i in self.axes)

    def _matrices(self, flat: tf.Tensor) -> Matrices:
        pieces = tf.split(flat, [math.prod(shape) for shape in self._shapes()]) if self.axes else []
        return dict(zip(self.axes, map(tf.reshape, pieces, self._shapes()), strict=True))

    def _flat(self, matrices: Mapping[Axis, tf.Tensor]) -> tf.Tensor:
        return tf.concat([tf.zeros([0]), *(tf.reshape(matrices[axis], [-1]) for axis in self.axes)], 0)
