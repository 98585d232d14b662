"""Triton's own interpreter as the judge of each launch's values."""

import multiprocessing
import warnings
from contextlib import contextmanager

import numpy as np
import torch
from triton.runtime import JITFunction, interpreter

from opbase.core.dtypes import DType
from opbase.frontends.torch.tensors import TORCH_DTYPES
from opbase.frontends.triton import backend

_TOLERANCES = {DType.FLOAT32: 2e-5, DType.FLOAT16: 2e-3, DType.BFLOAT16: 2e-2}


class CannotInterpret(Exception):
    pass


def _contents(tensor):
    return tensor.buffer.contents.flat(*tensor.region).copy()


def _in_child(call, flats, pipe):
    """The interpreter patches `triton.language` for good, so it gets a process of its own."""
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):  # NumPy 2.3 no longer makes an int of an array of one
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index
    JITFunction.__call__ = lambda self, *a, **k: interpreter.InterpretedFunction(self.fn)(*a, **k)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    memory = [torch.from_numpy(flat.view(np.uint8)) for flat in flats]

    def on_host(name, value):
        if isinstance(value, tuple):
            return tuple(on_host(f"{name}[{n}]", part) for n, part in enumerate(value))
        if name not in call.pointers:
            return value
        (operand, offset), dtype = call.operands.addresses[name], call.pointers[name].tensor.dtype
        return memory[operand].view(TORCH_DTYPES[dtype])[offset:]

    try:
        arguments = {name: on_host(name, value) for name, value in call.arguments.items()}
        kernel = interpreter.InterpretedFunction(call.function.fn)
        kernel.run(**arguments, grid=call.sizes, warmup=False)
        pipe.send([each.numpy() for each in memory[call.operands.inputs :]])
    except BaseException as error:
        pipe.send(repr(error))


def interpreted(call):
    """What the call would leave in the operands that it writes."""
    call.device.synchronize()
    tensors, forking = call.operands.tensors, multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe()
    child = forking.Process(target=_in_child, args=(call, [*map(_contents, tensors)], theirs))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    theirs.close()
    try:
        results = ours.recv()
    except EOFError:
        results = "the interpreter crashed"
    child.join()
    if isinstance(results, str):
        raise CannotInterpret(results)
    outputs = tensors[call.operands.inputs :]
    return [raw.view(x.dtype.numpy) for raw, x in zip(results, outputs, strict=True)]


def assert_matches(call, expected, slack=1):
    call.device.synchronize()
    tensors, names, inputs, _ = call.operands
    for tensor, name, wanted in zip(tensors[inputs:], names[inputs:], expected, strict=True):
        got, message = _contents(tensor), f"{name} of {call.function.__name__}"
        if tensor.dtype not in _TOLERANCES:
            np.testing.assert_array_equal(got, wanted, message)
            continue
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        tolerance = _TOLERANCES[tensor.dtype] * slack
        sizes = abs(wanted[np.isfinite(wanted) & (wanted != 0)])
        typical = np.median(sizes) if sizes.size else 1.0
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * typical, err_msg=message)


@contextmanager
def judging(slack=1):
    """Each launch in the block must match the interpreter. Gives the kernels that did."""
    matched, launch = [], backend._launch

    def judged_launch(call):
        expected = interpreted(call)
        launch(call)
        assert_matches(call, expected, slack)
        matched.append(call.function)

    backend._launch = judged_launch
    try:
        yield matched
    finally:
        backend._launch = launch
