"""Runs the programs from `benchmarks.export` on the device that JAX finds, and prints their errors or times.

    python -m benchmarks.replay FILE ...

It needs JAX and NumPy, and neither TensorFlow nor this package.
"""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend, get_compile_options

TIMED_CALLS = 7


def compiled(program: dict[str, Any]) -> Callable[[list[jax.Array]], list[jax.Array]]:
    options = get_compile_options(num_replicas=1, num_partitions=1)
    executable = get_backend().compile_and_load(program["text"], jax.devices()[:1], options)
    return lambda inputs: jax.block_until_ready(executable.execute(inputs))


def errors(
    run: Callable[..., Any], program: dict[str, Any], about: dict[str, Any], arrays: Any
) -> Iterator[str]:
    """How far each result lies from the truth."""
    results = run([jax.device_put(arrays[name]) for name in program["inputs"]])
    for name, result in zip(program["results"], results, strict=True):
        found, truth = np.asarray(result, np.float64), arrays[name]
        if name == "gradient":
            error = np.linalg.norm(found[:: about["stride"]] - truth) / np.linalg.norm(truth)
            yield f"gradient {error:.1e} of its norm"
        elif name == "pixels":
            distances = np.abs(found - truth)
            yield f"{np.count_nonzero(distances)} of {truth.size} values, by up to {distances.max():.2g}"
        else:
            yield f"log w {np.abs(found - truth).max() / about['dims'] / math.log(2):.1e} bits/dim"


def milliseconds(run: Callable[..., Any], program: dict[str, Any]) -> float:
    """The median time of a call on random inputs, after one call that is not timed."""
    rng = np.random.default_rng(0)
    inputs, times = [], []
    for shape, dtype in program["shapes"]:
        values = rng.normal(0, 0.02, shape) if "float" in dtype else rng.integers(256, size=shape)
        inputs.append(jax.device_put(values.astype(dtype)))
    for _ in range(1 + TIMED_CALLS):
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def main(paths: list[Path]) -> None:
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    files = {path.stem: np.load(path) for path in paths}
    abouts = {model: json.loads(str(arrays["about"])) for model, arrays in files.items()}
    programs = {(model, name): each for model in files for name, each in abouts[model]["programs"].items()}
    with ThreadPoolExecutor() as pool:  # all are compiled before any is timed
        runs = {key: pool.submit(compiled, program) for key, program in programs.items()}
    for (model, name), program in programs.items():
        run = runs[model, name].result()
        if "shapes" in program:
            finding = f"{milliseconds(run, program):.1f} ms"
        else:
            finding = ", ".join(errors(run, program, abouts[model], files[model]))
        print(f"{model:<24} {name:<11} {finding}", flush=True)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
