"""Multi-head dot-product attention (Vaswani et al. 2017)."""

import functools

from flows.backend import parallel_map, tf
from flows.errors import FlowsError
from flows.nn import scope
from flows.nn.layers import product
from flows.nn.reuse import compiled

MAX_POSITIONS = 8192  # the scores of one image and four heads then take 1 GB


def check_positions(count: int) -> None:
    if count > MAX_POSITIONS:
        raise FlowsError(
            f"attention over {count} positions is past the limit of {MAX_POSITIONS}: "
            "use smaller images, or a model without attention"
        )


def attend(qkv: tf.Tensor, heads: int, causal: bool = False) -> tf.Tensor:
    """softmax(q kᵀ / √d) v: from [N, T, 3 · heads · d], ordered [q/k/v, head, channel], to [N, T, heads · d]."""
    if scope.initializing():  # a whole init batch of T × T scores would not fit in memory
        program = _program(heads, causal)
        return tf.concat(parallel_map(program, tf.split(qkv, qkv.shape[0])), 0)
    return _attend(qkv, heads, causal)


@functools.cache
def _program(heads: int, causal: bool) -> tf.types.experimental.GenericFunction:
    return compiled(lambda qkv: _attend(qkv, heads, causal))


def _attend(qkv: tf.Tensor, heads: int, causal: bool) -> tf.Tensor:
    # Positions go last and scores are [key, query]: every reduction then runs across rows, which
    # vectorises, and the division is applied to the small result instead of the scores.
    positions, depth = qkv.shape[1], qkv.shape[2] // (3 * heads)
    q, k, v = (
        tf.reshape(tf.transpose(part, [0, 2, 1]), [-1, depth, positions]) for part in tf.split(qkv, 3, -1)
    )
    scores = product(tf.matmul, k, q * depth**-0.5, transpose_a=True)
    if causal:
        order = tf.range(positions)
        scores = tf.where(order[:, None] <= order, scores, scores.dtype.min)
    weights = tf.exp(scores - tf.stop_gradient(tf.reduce_max(scores, 1, keepdims=True)))
    mixed = product(tf.matmul, v, weights) / tf.reduce_sum(weights, 1, keepdims=True)
    return tf.transpose(tf.reshape(mixed, [-1, heads * depth, positions]), [0, 2, 1])
