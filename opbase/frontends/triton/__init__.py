"""Triton kernels: its own front end gives its IR, which is translated into ours."""

from importlib import import_module
from importlib.util import find_spec

from opbase.core.errors import OpbaseError

HOW_TO_INSTALL = "pip install 'opbase[triton]', which brings triton-ascend and needs Linux"


class TritonMissing(OpbaseError, ImportError):
    pass


def install() -> None:
    """Makes Triton launch on the current device."""
    if not find_spec("triton") or not find_spec("triton.backends.ascend"):
        raise TritonMissing(f"Triton for Ascend is missing: {HOW_TO_INSTALL}")
    import_module("opbase.frontends.triton.backend").install()
