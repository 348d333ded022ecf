"""Each family trains, loads, scores and samples with each kind of data and of condition."""

import numpy as np
import pytest

import flows
from tests.helpers import smooth_images

FAMILIES = {
    "swift": dict(filters=8, blocks=1),
    "flowpp-tiny": dict(filters=8, attention=False),
    "vflow-tiny": dict(filters=8, attention=False),
    "glow": dict(filters=8, steps_per_level=1, scales=1),
    "realnvp": dict(filters=8, blocks=1, steps_per_level=1, scales=1),
    "tarflow-tiny": dict(blocks=1, steps_per_level=2),
    "jet-tiny": dict(blocks=1, steps_per_level=2),
}
PIXELS = smooth_images(48, (4, 4, 3))
FIELDS = 1e4 + np.random.default_rng(0).standard_normal((48, 4, 4, 2)).cumsum(1)
CASES = [(name, "pixels", "vector") for name in FAMILIES] + [
    (name, "pixels" if name == "swift" else "continuous", "image") for name in FAMILIES
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "values", "kind"), CASES)
def test_from_training_to_samples(tmp_path, family, values, kind):
    x = FIELDS if values == "continuous" else PIXELS
    condition = x.mean((1, 2)) if kind == "vector" else x.reshape(48, 2, 2, 2, 2, -1).mean((2, 4))
    data = dict(data=x[8:], condition=condition[8:], valid_data=x[:8], valid_condition=condition[:8])
    recipe = dict(steps=10, total_bs=8, lr=3e-3, warmup_steps=0, ema_decay=0, iw_samples=0, sample_count=0)
    flows.train(model=family, **FAMILIES[family], **data, **recipe, continuous=x is FIELDS, logdir=tmp_path)

    model, x, condition = flows.load(tmp_path), x[:8], condition[:8]
    result = flows.evaluate(model, x, condition=condition, iw_samples=2)
    own, swapped = (model.nats_per_dim(x, 2, condition=c) for c in (condition, condition[::-1]))
    assert getattr(result, model.space.score_name) == pytest.approx(own.mean() / model.space.nats_per_unit)
    assert np.all(own != swapped)
    decoded = model.decode(model.encode(x, condition=condition), condition=condition)
    assert decoded.dtype == (np.uint8 if values == "pixels" else np.float32)
    np.testing.assert_allclose(decoded, x, rtol=1e-6)
    with pytest.raises(flows.FlowsError, match="condition"):
        flows.evaluate(model, x)
