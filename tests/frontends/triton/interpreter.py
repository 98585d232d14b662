"""Triton's own interpreter as the judge of each launch's values."""

import multiprocessing
import re
import traceback
import warnings
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import JITFunction, interpreter
from triton.runtime.interpreter import TensorHandle as Handle

from opbase.core.dtypes import DType
from opbase.frontends.torch.tensors import TORCH_DTYPES
from opbase.frontends.triton import backend
from opbase.runtime.memory.unwritten import poison

_TOLERANCES = {DType.FLOAT32: 2e-5, DType.FLOAT16: 2e-3, DType.BFLOAT16: 2e-2}


class CannotInterpret(Exception):
    pass


def _contents(tensor):
    return tensor.buffer.contents.flat(*tensor.region).copy()


def _mend_interpreter():
    """Where it falls short of the compiler. None of this uses opbase's own arithmetic."""
    builder, patch_lang = interpreter.interpreter_builder, interpreter._patch_lang
    numpy_dtype, atomic = interpreter._get_np_dtype, builder.create_atomic_rmw

    def counted(*bounds, **options):  # a loop's counter is a tensor, with `.to`
        bounds += (options["step"],) if "step" in options else ()
        return (tl.tensor(builder.get_int32(n), tl.int32) for n in range(*bounds))

    def patched(function):
        scope = patch_lang(function)
        # NumPy 2.3 no longer makes an int of an array of one.
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        tl.range = function.__globals__["range"] = counted
        return scope

    def library(name, path, symbol, operands, kind, is_pure):
        function = getattr(np, re.sub(r"^__hmf_|(_fp32|f|Dh)$", "", symbol))
        result = function(*[each.data for each in operands]).astype(numpy_dtype(kind.scalar))
        return Handle(result, kind.scalar)

    def dense_atomic(kind, *operands):  # it takes no notice of the strides of a broadcast
        dense = [Handle(np.ascontiguousarray(x.data), x.dtype) for x in operands[:3]]
        return atomic(kind, *dense, *operands[3:])

    def with_bfloat16(kind):  # it would do arithmetic on the bits, and round towards zero
        is_bfloat = getattr(kind, "scalar", kind) == tl.bfloat16
        return np.dtype(ml_dtypes.bfloat16) if is_bfloat else numpy_dtype(kind)

    def argument(value):  # a float would take the type of the tensor beside it
        is_float = isinstance(value, float)
        return tl.tensor(builder.get_fp32(value), tl.float32) if is_float else convert(value)

    convert, interpreter._implicit_cvt = interpreter._implicit_cvt, argument
    interpreter._patch_lang, interpreter._get_np_dtype = patched, with_bfloat16
    builder.cast_impl = lambda x, kind: Handle(x.data.astype(with_bfloat16(kind)), kind.scalar)
    builder.get_bf16 = lambda x: Handle(np.array([x], ml_dtypes.bfloat16), tl.bfloat16)
    builder.create_extern_elementwise, builder.create_atomic_rmw = library, dense_atomic
    builder.get_string_attr, Handle.set_attr = builder.get_str_attr, lambda *_: None
    builder.get_type_array_attr = list
    JITFunction.__call__ = lambda self, *a, **k: interpreter.InterpretedFunction(self.fn)(*a, **k)


def _follow_addresses(call, memory):
    """Makes the addresses of the device lead to the copies on the host."""

    def to_pointer(address, kind):
        moved = address.data.astype(np.uint64)
        for place, copy in zip(call.places, memory, strict=False):
            is_inside = (address.data >= place.address) & (address.data < place.address + len(copy))
            moved[is_inside] = address.data[is_inside] - place.address + copy.data_ptr()
        return Handle(moved, kind.scalar)

    interpreter.interpreter_builder.create_int_to_ptr = to_pointer


def _in_child(call, flats, pipe):
    """The interpreter patches `triton.language` for good, so it gets a process of its own."""
    _mend_interpreter()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    memory = [torch.from_numpy(flat.view(np.uint8)) for flat in flats]
    _follow_addresses(call, memory)

    def on_host(name, value):
        if isinstance(value, tuple):
            return tuple(on_host(f"{name}[{n}]", part) for n, part in enumerate(value))
        if name not in call.pointers:
            return value
        (operand, offset), dtype = call.operands.addresses[name], call.pointers[name].tensor.dtype
        whole = len(memory[operand]) // dtype.itemsize * dtype.itemsize
        return memory[operand][:whole].view(TORCH_DTYPES[dtype])[offset:]

    try:
        arguments = {name: on_host(name, value) for name, value in call.arguments.items()}
        kernel = interpreter.InterpretedFunction(call.function.fn)
        kernel.run(**arguments, grid=call.sizes, warmup=False)
        pipe.send([each.numpy() for each in memory[call.operands.inputs :]])
    except BaseException as error:
        pipe.send("".join(traceback.format_exception(error))[-3000:])


def interpreted(call):
    """What the call would leave in the operands that it writes."""
    call.device.synchronize()
    tensors, forking = call.operands.tensors, multiprocessing.get_context("fork")
    poison(tensors[call.operands.inputs :])  # as the launch will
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
