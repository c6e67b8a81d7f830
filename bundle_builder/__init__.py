"""Tools for the home hospital: train, export and sign a model, compare models, and pool results."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
