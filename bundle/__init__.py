"""The bundle format that hospitals exchange: the task, the feature schema and the signed networks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
