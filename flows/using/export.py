"""A model as a TensorFlow SavedModel, which scores and samples without this package."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flows.backend import tf
from flows.errors import FlowsError
from flows.files import write_json
from flows.gate import guard_folder
from flows.models.densities import StandardLogistic, StandardNormal
from flows.models.model import Model
from flows.using.outputs import atomic_folder
from flows.version import __version__

MAX_MICRO_BATCH = 16  # a call on fewer rows is padded to this


def export(model: Model, path: Path) -> list[str]:
    """Write `model` to the new folder `path`, and return the names of its functions."""
    guard_folder("--out", path)
    module = tf.Module()
    module.weights = tf.Variable(model.weights, trainable=False)
    functions = _functions(model, module.weights)
    signatures = {}
    for name, (function, inputs, output) in functions.items():
        setattr(module, name, _traced(function, inputs))
        signatures[name] = _traced(_named(getattr(module, name), output), inputs)
    description = {
        "model": model.spec.to_json(),
        "weights_hash": model.weights_hash(),
        "noise_shapes": model.noise_shapes,
        "latent_size": model.latent_size,
        "version": __version__,
    }
    with atomic_folder(path) as folder:
        try:
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            tf.saved_model.save(module, str(folder), signatures, options)
        except tf.errors.OpError as error:
            raise FlowsError(f"cannot write {path}: {error.message}") from error
        write_json(folder / "assets.extra" / "flowbits.json", description)
    return list(functions)


def _functions(model: Model, weights: tf.Variable) -> dict[str, tuple[Callable, list[tf.TensorSpec], str]]:
    """Each function with its inputs and the name of its output."""
    size, dtype, step = min(model.micro_batch, MAX_MICRO_BATCH), model.dtype, 256 // model.levels
    compiled = tf.function(autograph=False, jit_compile=model.one_program)
    forward = compiled(lambda flat, levels, *noise: model.forward(flat, levels, noise).log_weight)
    generate = compiled(lambda flat, latents: model.generate(flat, latents))

    def log_weight(levels: tf.Tensor, *noise: tf.Tensor) -> tf.Tensor:
        """log w [N] in nats."""
        tf.debugging.assert_less(tf.cast(levels, tf.int32), model.levels, "levels must be below 2 ** bits")
        for item in noise:
            tf.debugging.assert_equal(tf.shape(item)[0], tf.shape(levels)[0], "noise needs a row per image")
        return _in_micro_batches(forward, weights.read_value(), [levels, *noise], size, dtype)

    def decode(latents: tf.Tensor) -> tf.Tensor:
        levels = _in_micro_batches(generate, weights.read_value(), [latents], size, tf.int32)
        return tf.cast(levels * step, tf.uint8)

    def bits_per_dim(images: tf.Tensor, iw_samples: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        tf.debugging.assert_positive(iw_samples, "iw_samples must be at least 1")
        count, levels = tf.shape(images)[0], tf.cast(tf.cast(images, tf.int32) // step, tf.uint8)

        def add_draw(draw: tf.Tensor, log_sum: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            noise = [
                tf.random.stateless_normal([count, *shape], _key(seed, 2 * draw + lift), dtype=dtype)
                for lift, shape in enumerate(model.noise_shapes)
            ]
            drawn = tf.cast(log_weight(levels, *noise), tf.float64)
            return draw + 1, tf.reduce_logsumexp([log_sum, drawn], axis=0)

        start = (tf.constant(0), tf.fill([count], tf.constant(-math.inf, tf.float64)))
        _, log_sum = tf.while_loop(lambda draw, _: draw < iw_samples, add_draw, start, parallel_iterations=1)
        return (tf.math.log(tf.cast(iw_samples, tf.float64)) - log_sum) / (model.dims * math.log(2))

    def sample(count: tf.Tensor, temperature: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        latents = tf.random.stateless_normal([count, model.latent_size], _key(seed, -1), dtype=dtype)
        if type(model.parts.base) is StandardLogistic:  # logit Φ(latents)
            below, above = (tf.math.erfc(sign * latents / math.sqrt(2)) for sign in (-1, 1))
            latents = tf.math.log(below / above)
        return decode(tf.cast(temperature, dtype) * latents)

    def rows(name: str, shape: Sequence[int], kind: tf.DType) -> tf.TensorSpec:
        return tf.TensorSpec([None, *shape], kind, name)

    names = ("dequantization_noise", "augmentation_noise")
    noise = [rows(name, shape, dtype) for name, shape in zip(names, model.noise_shapes, strict=False)]
    iw_samples, count = (tf.TensorSpec([], tf.int32, name) for name in ("iw_samples", "count"))
    seed, temperature = tf.TensorSpec([], tf.int64, "seed"), tf.TensorSpec([], tf.float32, "temperature")
    functions: dict[str, tuple[Callable, list[tf.TensorSpec], str]] = {
        "log_weight": (log_weight, [rows("levels", model.shape, tf.uint8), *noise], "log_weight"),
        "bits_per_dim": (bits_per_dim, [rows("images", model.shape, tf.uint8), iw_samples, seed], "bpd"),
        "decode": (decode, [rows("latents", [model.latent_size], dtype)], "images"),
    }
    if type(model.parts.base) in (StandardNormal, StandardLogistic):  # another is drawn by NumPy code
        functions["sample"] = (sample, [count, temperature, seed], "images")
    return functions


def _in_micro_batches(
    function: Callable, weights: tf.Tensor, arrays: Sequence[tf.Tensor], size: int, dtype: tf.DType
) -> tf.Tensor:
    """`function(weights, *arrays)` on any number of rows, `size` at a time: one shape, and bounded memory."""
    count = tf.shape(arrays[0])[0]
    rows = tf.minimum(tf.reshape(tf.range((count + size - 1) // size * size), [-1, size]), count - 1)

    def run(batch: tf.Tensor) -> tf.Tensor:
        return function(weights, *(tf.gather(array, batch) for array in arrays))

    results = tf.map_fn(tf.autograph.experimental.do_not_convert(run), rows, fn_output_signature=dtype)
    return tf.reshape(results, [-1, *results.shape[2:]])[:count]


def _key(seed: tf.Tensor, purpose: Any) -> tf.Tensor:
    return tf.stack([seed, tf.cast(purpose, tf.int64)])


def _named(function: Callable, output: str) -> Callable:
    return lambda *inputs: {output: function(*inputs)}


def _traced(function: Callable, inputs: Sequence[tf.TensorSpec]) -> Callable:
    return tf.function(function, input_signature=inputs, autograph=False)
