"""How each of PyTorch's operators is made from ours. `table.py` gives the form of an entry."""

from importlib import import_module
from pkgutil import walk_packages

for _module in walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
