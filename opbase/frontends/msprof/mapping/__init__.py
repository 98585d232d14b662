"""From CANN's operator types to the library's operators. Each module adds rules for a family."""

from importlib import import_module
from pkgutil import iter_modules

from opbase.frontends.msprof.mapping.rules import Call, call_for

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

__all__ = ["Call", "call_for"]
