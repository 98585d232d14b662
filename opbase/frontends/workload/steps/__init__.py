"""The kinds of step. Every module here is loaded, so a new kind is one new class."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)
