"""4× super-resolution: `python -m examples.super_resolution data/train_32x32.npy data/valid_32x32.npy`.

The model learns p(image | the image at a quarter of its width), and its samples are guesses at the detail.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.image import imsave

import flows

FACTOR = 4


def shrink(images: np.ndarray) -> np.ndarray:
    """The mean of each block of FACTOR × FACTOR pixels."""
    count, height, width, channels = images.shape
    blocks = images.reshape(count, height // FACTOR, FACTOR, width // FACTOR, FACTOR, channels)
    return blocks.mean((2, 4), dtype=np.float32)


def main(train: Path, valid: Path, logdir: Path, steps: int) -> None:
    sharp, more = np.load(train, mmap_mode="r"), np.load(valid)
    flows.train(
        data=sharp,
        condition=shrink(sharp),
        valid_data=more,
        valid_condition=shrink(more),
        flip=True,
        logdir=logdir,
        steps=steps,
    )
    model = flows.load(logdir)
    print(f"{flows.evaluate(model, more, condition=shrink(more)).bpd:.3f} bits/dim given the small image")

    # Rows of the picture: the condition, two samples, and the original.
    shown = more[np.linspace(0, len(more) - 1, 10).astype(int)]
    small = shrink(shown)
    samples = [model.sample(len(small), temperature=0.8, seed=seed, condition=small) for seed in (0, 1)]
    rows = [small.repeat(FACTOR, 1).repeat(FACTOR, 2).astype(np.uint8), *samples, shown]
    picture = np.vstack([np.hstack(list(row)) for row in rows]).repeat(2, 0).repeat(2, 1)
    imsave(logdir / "super-resolution.png", picture.squeeze(), cmap="gray", vmin=0, vmax=255)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="8-bit images [N, H, W, C], as `flows prepare` writes them")
    parser.add_argument("valid", type=Path, help="other images of that size")
    parser.add_argument("--logdir", type=Path, default="runs/super-resolution")
    parser.add_argument("--steps", type=int, default=800)
    main(**vars(parser.parse_args()))
