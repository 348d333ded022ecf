"""Each published family still computes the function that agreed with its authors' program.

The files in tests/stored/parity hold small weights, two images, their noise and their log w. Our own code
wrote them, at a commit where every comparison with the authors' outputs passed. Those outputs are not in this
repository, so those tests skip in a fresh clone, and these do not. To write the files again, first run those
tests, and then `python -m tests.families.test_parity`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import flows
from flows.density.spec import ModelSettings
from flows.models.code import Code
from tests.helpers import smooth_images

FOLDER = Path(__file__).parents[1] / "stored" / "parity"
SIZES = {
    "flowpp-cifar10": dict(filters=8, blocks=1, components=3),
    "vflow-cifar10": dict(filters=8, blocks=1, components=3),
    "glow-cifar10": dict(filters=8, scales=2, steps_per_level=2),
    "tarflow-imagenet64": dict(filters=128, blocks=1, steps_per_level=2),
    "jet-imagenet64": dict(filters=8, blocks=1, steps_per_level=30, patch=2),
}


def model_of(preset):
    return flows.Model(Code().describe(preset, (8, 8, 3), ModelSettings(**SIZES[preset])))


@pytest.mark.parametrize("preset", SIZES)
def test_stored_weights_give_the_stored_log_weight(preset):
    stored, model = np.load(FOLDER / f"{preset}.npz"), model_of(preset)
    assert list(model.layout.shapes) == json.loads(str(stored["paths"]))
    model.set_weights(stored["weights"])
    found = model.forward(model.weights, stored["images"], list(stored["noise"])).log_weight
    np.testing.assert_allclose(found, stored["log_weight"], atol=2e-5 * model.dims * np.log(2), rtol=0)


def write(preset):
    """Weights are perturbed, so that every layer counts. Large ones repeat, so that the file compresses."""
    model, rng, images = model_of(preset), np.random.default_rng(0), smooth_images(32)
    model.initialize(images)
    weights = model.weights.numpy() + rng.normal(0, 0.02, model.layout.size).astype(np.float32)
    for array in model.layout.unpack(weights).values():
        array[...] = np.resize(array.ravel()[:1009], array.shape)
    weights = weights.astype(np.float16)
    model.set_weights(weights)
    noise = np.array([rng.standard_normal((2, *shape), np.float32) for shape in model.noise_shapes])
    log_weight = model.forward(model.weights, images[:2], list(noise)).log_weight
    arrays = dict(weights=weights, images=images[:2], noise=noise, log_weight=log_weight)
    np.savez_compressed(FOLDER / f"{preset}.npz", paths=json.dumps(list(model.layout.shapes)), **arrays)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in SIZES:
        write(name)
