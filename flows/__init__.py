"""Normalizing flows on images: train them, measure their bits/dim, draw samples.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that importing this package
does not load TensorFlow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
