"""Jet against the outputs of its authors' program, and against its definition."""

import ast
import inspect

import numpy as np
import pytest

import flows
from flows.backend import tf
from flows.families import jet
from flows.models.code import Code
from flows.models.spec import ModelSettings
from flows.testing import check_bijection


def test_agrees_with_the_authors_program(shared, tmp_path):
    folder = shared / "reference" / "jet"
    model = flows.load(flows.import_checkpoint(folder / "jet.npz", tmp_path))
    expected = np.load(folder / "expected.npz")
    x, noise, weights = expected["image"], [expected["dequant_noise"]], model.weights
    with tf.GradientTape() as tape:
        tape.watch(weights)
        forward = model.forward(weights, x, noise)
        loss = -tf.reduce_mean(forward.log_weight)
    nats = 2e-5 * model.dims * np.log(2)
    np.testing.assert_allclose(forward.log_weight, expected["log_weight"], atol=nats, rtol=0)
    np.testing.assert_allclose(forward.latent, expected["latent"], atol=2e-4, rtol=0)
    norm = np.linalg.norm(tape.gradient(loss, weights).numpy().astype(np.float64))
    np.testing.assert_allclose(norm, expected["grad_norm"], rtol=1e-3)
    with model.bound_to(weights):
        sample, _ = model.parts.flow.inverse(tf.constant(expected["sample_latent"]))
    np.testing.assert_allclose(sample, expected["sample"], atol=2e-4, rtol=0)


def test_the_published_size():
    assert flows.Model(Code().describe("jet-imagenet64", (64, 64, 3))).layout.size == 207_177_216


@pytest.mark.parametrize(
    ("shape", "context", "settings"),
    [
        ((4, 4, 1), (4, 4, 2), {"patch": 2, "steps_per_level": 10}),
        ((2, 3, 3), (1, 1, 2), {"steps_per_level": 5, "coupling": "spline"}),  # patches of 1, odd in two ways
    ],
)
def test_the_flow_is_a_bijection(shape, context, settings):
    spec = Code().describe("jet-tiny", shape, ModelSettings(filters=4, **settings))
    check_bijection(Code().construct(spec)[0].flow, shape, context, perturbation=0.05)


def test_it_starts_as_the_identity():
    model = flows.Model(Code().describe("jet-tiny", (8, 8, 3), ModelSettings(filters=8, steps_per_level=5)))
    x = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3))
    model.initialize(x)
    latent = model.forward(model.weights, x, [np.zeros(x.shape)]).latent
    np.testing.assert_allclose(latent, (x + 0.5) / 127.5 - 1, atol=1e-6)


def test_it_is_written_with_public_names_only():
    nodes = list(ast.walk(ast.parse(inspect.getsource(jet))))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    used = {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "flows"}
    assert [name for name in imported if name.startswith("flows")] == ["flows"]
    assert used and used <= set(flows.__all__)
