"""Contract suites for components. Each is a function that raises at the first fault, and needs no pytest.

A suite takes a component as a job names it, and `type` may also be the class itself.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
