"""Running the command as a user would, and small data for it."""

import subprocess
import sys

import numpy as np


def command(*args, ranks=1):
    launcher = ["mpiexec", "-n", str(ranks)] if ranks > 1 else []
    return [*launcher, sys.executable, "-m", "flows", *map(str, args)]


def run(*args, ranks=1, expect=0, **kwargs):
    """Run `flows ARGS` in new processes; check its exit code, and that no traceback was shown."""
    done = subprocess.run(command(*args, ranks=ranks), capture_output=True, text=True, timeout=300, **kwargs)
    assert done.returncode == expect and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def smooth_images(count, shape=(8, 8, 3), seed=0):
    """Random walks in two dimensions: uint8 images that a flow can learn something about."""
    rng = np.random.default_rng(seed)
    walk = rng.normal(0, 2, (count, *shape)).cumsum(1).cumsum(2) + rng.normal(128, 20, (count, 1, 1, 1))
    return walk.clip(0, 255).astype(np.uint8)


def write_dataset(folder, shape=(8, 8, 3), train=64, valid=16):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate([("train", train), ("valid", valid)]):
        np.save(folder / f"{split}_{shape[0]}x{shape[1]}.npy", smooth_images(count, shape, seed))
    return folder
