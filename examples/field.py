"""A physical field with a known spectrum, as continuous data: `python -m examples.field`.

The field is Gaussian, so its density is known, and both the score and the samples can be checked.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import flows

SIDE = 16
WAVENUMBER = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE, 1 / SIDE)] * 2))
POWER = 100 / (1 + WAVENUMBER**2 / 4) ** 1.5  # the variance of each Fourier mode, in kelvin squared
MEAN = 280.0  # kelvin


def draw_fields(count: int, seed: int) -> np.ndarray:
    """Temperatures [count, SIDE, SIDE, 1]: white noise, filtered to the spectrum POWER."""
    white = np.random.default_rng(seed).standard_normal((count, SIDE, SIDE))
    return MEAN + np.fft.ifft2(np.fft.fft2(white) * np.sqrt(POWER)).real[..., None]


def power_of(fields: np.ndarray) -> np.ndarray:
    """The mean power in each Fourier mode."""
    return np.mean(np.abs(np.fft.fft2(fields[..., 0] - MEAN, norm="ortho")) ** 2, axis=0)


def true_nats_per_dim(fields: np.ndarray) -> float:
    """The score of the density that the fields were drawn from. No model beats it except by chance."""
    return float(0.5 * np.mean(np.log(2 * np.pi * POWER) + power_of(fields) / POWER))


def plot(real: np.ndarray, samples: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    rows = [np.hstack([np.pad(f[..., 0], 1, constant_values=np.nan) for f in x[:4]]) for x in (real, samples)]
    figure.colorbar(left.imshow(np.vstack(rows), cmap="coolwarm"), label="kelvin", shrink=0.6)
    left.set(title="data above, samples below", xticks=[], yticks=[], frame_on=False)
    order = np.argsort(WAVENUMBER, axis=None)[1:]
    right.loglog(WAVENUMBER.flat[order], power_of(samples).flat[order], ".", label="samples")
    right.loglog(WAVENUMBER.flat[order], POWER.flat[order], "k", label="true spectrum")
    right.set(xlabel="wavenumber", ylabel="power")
    right.legend()
    figure.savefig(path, dpi=100)


def main(logdir: Path, steps: int) -> None:
    test = draw_fields(1000, seed=2)
    flows.train(
        model="glow",
        data=draw_fields(20_000, seed=0),
        valid_data=draw_fields(256, seed=1),
        continuous=True,
        logdir=logdir,
        filters=32,
        steps_per_level=4,
        scales=2,
        steps=steps,
        total_bs=32,
        lr=1e-2,
        warmup_steps=50,
        lr_schedule="linear",
    )
    model = flows.load(logdir)
    score = flows.evaluate(model, test).nats_per_dim
    print(f"{score:.3f} nats/dim; the true density scores {true_nats_per_dim(test):.3f}")
    plot(test, model.sample(1000), logdir / "spectrum.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", type=Path, default="runs/field")
    parser.add_argument("--steps", type=int, default=1000)
    main(**vars(parser.parse_args()))
