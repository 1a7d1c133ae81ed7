"""Read and write Kafka topics. Each name loads on first use, for only the dataset needs torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
