"""Logs of events: reading them, counting them as of a moment, and splitting them into training rows.

The public names are those in `__init__.pyi`. Each loads on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
