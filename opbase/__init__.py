"""A cycle-approximate simulator of Ascend NPUs. One run gives a program's values and its time."""

import lazy_loader

# The public names are listed in __init__.pyi. Each loads on first use, so that commands start fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
