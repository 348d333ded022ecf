"""The affine autoregressive block of TarFlow (Zhai et al. 2024, arXiv 2412.06329)."""

from typing import Any

from flows.backend import tf
from flows.bijections.base import Bijection, Context, Result, Shapes, per_image, total
from flows.nn.module import Shape
from flows.nn.reuse import reusable
from flows.nn.transformer import CausalTransformer


class TransformerAffine(Bijection):
    """z_t = (x_t - b_t) exp(-a_t) over positions in raster order; a transformer makes a_t, b_t from x_<t."""

    def __init__(self, width: int, layers: int, dropout_p: float = 0.0) -> None:
        super().__init__()
        self.sizes = width, layers, dropout_p

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        height, width, channels = shape
        self.tokens = height * width, channels
        self.network = self.child(
            "net", CausalTransformer(height * width, channels, 2 * channels, *self.sizes)
        )
        return shape

    @reusable
    def forward(self, x: tf.Tensor, context: Context = None) -> Result:
        tokens = tf.reshape(x, [-1, *self.tokens])
        shifted = tf.pad(self.network(tokens)[:, :-1], [[0, 0], [1, 0], [0, 0]])
        a, b = tf.split(shifted, 2, -1)
        return tf.reshape((tokens - b) * tf.exp(-a), [-1, *x.shape[1:]]), -total(a)

    @reusable
    def inverse(self, y: tf.Tensor, context: Context = None) -> Result:
        """One position at a time, each overwriting its z with its x."""

        def advance(t: tf.Tensor, tokens: tf.Tensor, logdet: tf.Tensor, cache: Any) -> tuple[Any, ...]:
            h, cache = self.network.step(tf.gather(tokens, t), t, cache)
            a, b = tf.split(h, 2, -1)
            x = tf.gather(tokens, t + 1) * tf.exp(a) + b
            return t + 1, tf.tensor_scatter_nd_update(tokens, [[t + 1]], x[None]), logdet + total(a), cache

        tokens = tf.transpose(tf.reshape(y, [-1, *self.tokens]), [1, 0, 2])
        start = tf.constant(0), tokens, per_image(y), self.network.empty_cache(tf.shape(y)[0], y.dtype)
        _, tokens, logdet, _ = tf.while_loop(lambda t, *_: t < self.tokens[0] - 1, advance, start)
        return tf.reshape(tf.transpose(tokens, [1, 0, 2]), [-1, *y.shape[1:]]), logdet
