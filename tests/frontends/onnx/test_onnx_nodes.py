"""The onnx package's node tests, through the importer and the kernels.

Each launch is also checked against its operator's reference, so the references are held to
results that were written elsewhere.
"""

import sys
import warnings
from types import ModuleType

import numpy as np
from onnx.backend.test.case.node import collect_testcases

import opbase as ob
from opbase.frontends.onnx.file import Constant
from opbase.frontends.onnx.importer import Network
from opbase.frontends.onnx.node import CONVERTERS
from opbase.frontends.onnx.values import Unsupported
from opbase.runtime.device import InOrder

# As in NumPy, the extreme of nothing is an error.
EMPTY_EXTREMES = {
    f"test_reduce_{case}" for case in ("max_empty_set", "min_empty_set", "max_empty_set_bool")
}
# It counts the taps that overhang the padding, unlike onnxruntime and onnx's other cases.
MISTAKEN = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
SLOW_TO_MAKE = {"lppool": "LpPool", "image_decoder": "ImageDecoder", "affinegrid": "AffineGrid"}
DTYPES = {dtype.label for dtype in ob.DType} | {"float64", "int16", "uint16", "uint64"}


def applies(case):
    arrays = [each for inputs, outputs in case.data_sets for each in (*inputs, *outputs)]
    return (
        case.name not in (*EMPTY_EXTREMES, MISTAKEN)
        and len(case.model.graph.node) == 1
        and all(getattr(each, "dtype", np.dtype(object)).name in DTYPES for each in arrays)
        and min(opset.version for opset in case.model.opset_import) >= 7
        and not Network(case.model).unsupported()
    )


def evaluate(model, inputs, floats):
    network = Network(model)
    given = {each.name: np.asarray(x) for each, x in zip(network.inputs, inputs, strict=True)}
    values = network.start(floats, given)
    tensors = {name: values.upload(Constant.of(array), name) for name, array in given.items()}
    outputs = network.launch(values, tensors)
    return [network.as_declared(name, tensor.numpy(), floats) for name, tensor in outputs.items()]


def outcome(case):
    with ob.Device("ascend910b2", check=True, scheduler=InOrder()) as device:
        for inputs, outputs in case.data_sets:
            is_double = any(each.dtype == np.float64 for each in (*inputs, *outputs))
            results = evaluate(case.model, inputs, ob.DType.FLOAT32 if is_double else None)
            for got, expected in zip(results, outputs, strict=True):
                assert got.shape == expected.shape
                # The expected values of 16-bit floats were rounded after every step.
                rtol = {"float16": 4e-3, "bfloat16": 3e-2}.get(got.dtype.name, max(case.rtol, 1e-3))
                np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, 1e-5)
    assert not device.mismatches
    return {span.name for span in device.trace.kernels}


def test_node_cases(monkeypatch):
    # onnx makes an operator's cases as it imports their module, and these take it seconds.
    for module, kind in SLOW_TO_MAKE.items():
        assert kind not in CONVERTERS
        monkeypatch.setitem(
            sys.modules, f"onnx.backend.test.case.node.{module}", ModuleType(module)
        )
    with warnings.catch_warnings(action="ignore"):
        cases = list(filter(applies, collect_testcases(None)))
    passed, failed = {}, {}
    for case in cases:
        try:
            passed[case.name] = outcome(case)
        except Unsupported:
            continue
        except (AssertionError, ob.OpbaseError) as error:
            failed[case.name] = error
    launching, kernels = sum(map(bool, passed.values())), set().union(*passed.values())
    print(f"{len(passed)} of {len(cases)} pass; {launching} launch {len(kernels)} operators")
    assert not failed, {name: str(error)[:200] for name, error in failed.items()}
    assert len(passed) > 0.9 * len(cases) and launching > 400
