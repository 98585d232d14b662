"""ONNX files, run as ordinary operator calls. It needs the `onnx` extra."""

from importlib.util import find_spec

from opbase.core.errors import OpbaseError

if find_spec("onnx") is None:
    raise OpbaseError("ONNX files need the onnx package; run: pip install onnx")
