"""Stateless randomness: every draw is a function of a seed, a purpose and its own numbers.

Nothing is keyed by rank, micro-batch or time, which is why runs resume exactly and results do not
depend on how the work was shared out.
"""

import hashlib

import numpy as np

Seed = int | tuple[int, ...]


def key(seed: Seed, purpose: str, *numbers: int) -> int:
    """A 128-bit key."""
    seeds = seed if isinstance(seed, tuple) else (seed,)
    text = repr(([int(part) for part in seeds], purpose, [int(number) for number in numbers]))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "little")


def generator(seed: Seed, purpose: str, *numbers: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(key(seed, purpose, *numbers)))
