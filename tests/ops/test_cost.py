"""Timing a launch takes work in proportion to its text, not to its data."""

import tracemalloc

import pytest

import opbase as ob

VOCABULARY = 151936


@pytest.mark.parametrize(
    ("name", "shapes", "attrs"),
    [
        ("scatter", [(256, VOCABULARY)] * 3, {"axis": 1}),
        ("scatter_add", [(VOCABULARY, 64), (1 << 22,), (1 << 22, 64)], {}),
        ("gather", [(64, 1000), (20_000_000,)], {"axis": 1}),
        ("gather_elements", [(256, VOCABULARY)] * 2, {"axis": 1}),
    ],
)
def test_indices_take_no_host_memory(name, shapes, attrs):
    tracemalloc.start()
    try:
        with ob.Device(values=False) as device:
            inputs = map(ob.create_tensor, shapes, ["float16", "int64", "float16"])
            getattr(ob.ops, name)(*inputs, **attrs)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert device.trace.device_us > 100 and peak < 50e6
