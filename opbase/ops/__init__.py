"""The operator libraries. `ob.ops.NAME(*inputs, out=, tiling=, stream=, **attrs)` launches any."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import walk_packages
from typing import Any

from opbase.core.errors import OpbaseError
from opbase.runtime.calls import call_operator
from opbase.runtime.operator import Tiling
from opbase.runtime.registry import make_operator, operator_class
from opbase.runtime.stream import Stream
from opbase.runtime.tensor import Tensor

for _module in walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
# `ops.fft` is the operator, not the library that shares its name.
globals().pop("fft", None)


def __getattr__(name: str) -> Callable[..., Any]:
    try:
        documented = operator_class(name)
    except OpbaseError as error:
        raise AttributeError(str(error)) from None

    def launch(
        *inputs: Tensor,
        out: Any = None,
        tiling: Tiling | None = None,
        stream: Stream | None = None,
        **attrs: Any,
    ) -> Any:
        outputs = () if out is None else out if isinstance(out, list | tuple) else (out,)
        results = call_operator(make_operator(name, attrs), inputs, outputs, tiling, stream)
        return results[0] if len(results) == 1 else tuple(results)

    launch.__name__, launch.__doc__ = name, documented.__doc__
    globals()[name] = launch
    return launch
