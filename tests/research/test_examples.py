"""The examples of continuous data and of conditions run as written."""

import numpy as np
import pytest
from matplotlib.image import imread
from scipy import stats

from examples import field, super_resolution
from tests.helpers import write_dataset


def test_the_true_score_of_the_field_is_that_of_a_gaussian_with_its_covariance():
    impulses = np.eye(field.SIDE**2).reshape(-1, field.SIDE, field.SIDE)
    covariance = np.fft.ifft2(np.fft.fft2(impulses) * field.POWER).real.reshape(len(impulses), -1)
    fields = field.draw_fields(200, seed=0)
    gaussian = stats.multivariate_normal(np.full(len(impulses), field.MEAN), covariance)
    score = field.true_nats_per_dim(fields)
    assert score == pytest.approx(-gaussian.logpdf(fields.reshape(200, -1)).mean() / len(impulses))
    assert score == pytest.approx(gaussian.entropy() / len(impulses), abs=0.01)


@pytest.mark.slow
def test_the_field(tmp_path, capsys):
    field.main(tmp_path, steps=3)
    assert "nats/dim; the true density scores" in capsys.readouterr().out
    assert imread(tmp_path / "spectrum.png").std() > 0


@pytest.mark.slow
def test_super_resolution(tmp_path):
    data = write_dataset(tmp_path / "data")
    super_resolution.main(data / "train_8x8.npy", data / "valid_8x8.npy", tmp_path / "run", steps=3)
    assert imread(tmp_path / "run/super-resolution.png").shape[:2] == (2 * 4 * 8, 2 * 10 * 8)
