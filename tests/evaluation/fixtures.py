import numpy as np
import pytest

from flows.density.spec import ModelSettings
from flows.families.registry import resolve_spec
from flows.models.model import Model
from flows.runs.checkpoints import Checkpoint, save_checkpoint
from tests.evaluation.toys import noise_images, save_bell
from tests.helpers import smooth_images


@pytest.fixture
def bell(tmp_path):
    """A run folder with one checkpoint of the 3-bit toy."""
    save_bell(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "images.npy", noise_images(11))
    return tmp_path / "images.npy"


@pytest.fixture(scope="session")
def vflow(tmp_path_factory):
    """A real model with both lifts, its checkpoint, and a file of images."""
    folder, images = tmp_path_factory.mktemp("vflow"), smooth_images(16, (4, 4, 3))
    model = Model(
        resolve_spec("vflow-tiny", (4, 4, 3), ModelSettings(filters=4, components=2, attention=False))
    )
    model.initialize(images, seed=0)
    weights = model.layout.unpack(model.weights.numpy())
    np.save(folder / "images.npy", images[:5])
    checkpoint = save_checkpoint(folder, Checkpoint(model.spec, 0, {"ema": weights, "raw": weights}))
    return model, checkpoint, folder / "images.npy"
