"""Trace and compile a block once, however often a model repeats it.

The largest published model has 400 blocks in a handful of shapes. A module with a `@reusable` method is
a *unit*: the method becomes an XLA program that takes the weights as an argument, and units with equal
signatures share it. Its gradient is a second program that recomputes the activations, so training keeps
only each unit's inputs, and the costly results that it marks with `Scope.keep` or `kept_product`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from flows.backend import tf, uses_tf32
from flows.nn import scope
from flows.nn.dropout import salted_keys
from flows.nn.layout import bind
from flows.nn.module import Module

F = TypeVar("F", bound=Callable[..., Any])
_CONSTANTS = (type(None), bool, int, float, str)  # each value gets a program of its own


def reusable(method: F) -> F:
    """Mark a method whose results are tensors or lists of them. Arguments may also be plain constants."""

    @functools.wraps(method)
    def call(module: Module, *args: Any, **named: Any) -> Any:
        now = scope.current()
        if now.values is None or module not in now.values:  # on stored values, or inside another unit
            result = method(module, *args, **named)
        else:
            result = _call_unit(method, module, [now.values[module], args, named])
        scope.observe(module, result)
        return result

    call.reusable = True  # type: ignore[attr-defined]
    return cast(F, call)


def kept_product(y: tf.Tensor) -> tf.Tensor:
    """`y`. Where memory allows, a unit's gradient reads it back, and XLA drops the product that gave it."""
    now = scope.current()
    value = now.keep(lambda: y) if now.keep_products else y
    return y if value is y else tf.custom_gradient(lambda _: (value, lambda upstream: upstream))(y)


def _call_unit(method: Callable[..., Any], module: Module, inputs: list[Any]) -> Any:
    now, keys = scope.current(), salted_keys(module)
    # The gradient is traced later, outside this scope.
    modes = {name: getattr(now, name) for name in ("network_dtype", "plain", "guidance", "keep_products")}
    tensors = [slot for slot in tf.nest.flatten(inputs) if not isinstance(slot, _CONSTANTS)]
    frame = tf.nest.map_structure(lambda slot: slot if isinstance(slot, _CONSTANTS) else ..., inputs)

    def pure(keys: tf.Tensor | None, tensors: list[tf.Tensor], **changes: Any) -> Any:
        given = iter(tensors)
        weights, args, named = tf.nest.map_structure(lambda slot: next(given) if slot is ... else slot, frame)
        with bind(module, weights), scope.using(dropout_keys=keys, **modes, **changes):
            return method(module, *args, **named)

    if now.programs is None:
        return pure(keys, tensors)
    identity = method, module.signature(), repr(frame), uses_tf32(), *modes.values()
    if identity not in now.programs:
        now.programs[identity] = compiled(_keeping(pure)), compiled(_gradient_of(pure))
    forward, backward = now.programs[identity]
    if not now.recompute:
        return forward(keys, tensors)[0]

    @tf.custom_gradient
    def recomputing(*tensors: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        outputs = forward(keys, list(map(tf.stop_gradient, tensors)))
        result, kept = tf.nest.map_structure(tf.stop_gradient, outputs)
        return result, lambda *upstream: backward(keys, list(tensors), kept, tf.nest.flatten(upstream))

    return recomputing(*tensors)


def _keeping(pure: Callable[..., Any]) -> Callable[..., Any]:
    def forward(keys: tf.Tensor | None, tensors: list[tf.Tensor]) -> tuple[Any, list[tf.Tensor]]:
        kept: list[tf.Tensor] = []

        def keep(compute: Callable[[], tf.Tensor]) -> tf.Tensor:
            value = compute()
            kept.append(tf.stop_gradient(value))
            return value

        return pure(keys, tensors, keep=_outside_loops(keep)), kept

    return forward


def _gradient_of(pure: Callable[..., Any]) -> Callable[..., Any]:
    def gradient(
        keys: tf.Tensor | None, tensors: list[tf.Tensor], kept: list[tf.Tensor], upstream: list[tf.Tensor]
    ) -> Any:
        replay = iter(kept)
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            outputs = tf.nest.flatten(pure(keys, tensors, keep=_outside_loops(lambda _: next(replay))))
        return tape.gradient(outputs, tensors, upstream, unconnected_gradients="zero")

    return gradient


def _outside_loops(keep: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """A result inside a loop or a branch cannot leave it, so it is always recomputed."""
    graph = tf.compat.v1.get_default_graph()
    return lambda compute: keep(compute) if tf.compat.v1.get_default_graph() is graph else compute()


def compiled(function: Callable[..., Any]) -> Any:
    return tf.function(function, jit_compile=True, autograph=False)
