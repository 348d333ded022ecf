"""The released path of `flows.using.latents.interpolate`."""

from flows.using.latents import interpolate

__all__ = ["interpolate"]
