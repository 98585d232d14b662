"""A seeded sample of PyTorch's own operator tests. `benchmarks/bench_op_db.py` runs them all."""

import random

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
pytest.importorskip("expecttest", reason="PyTorch's operator tests need expecttest")

from benchmarks.bench_op_db import check, entries  # noqa: E402
from opbase.frontends.torch.aten.table import ENTRIES  # noqa: E402

# Those that are an overload in the table by the same name, so each has a kernel in float32.
IN_THE_TABLE = sorted({name.partition(".")[0] for name in ENTRIES} & set(entries(torch.float32)))
MODELS = [
    *(
        "cross_entropy",
        "embedding",
        "layer_norm",
        "batch_norm",
        "instance_norm",
        "conv2d",
        "conv3d",
    ),
    *("conv_transpose1d", "max_pool3d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate.bicubic"),
    *("pad.reflect", "pad.circular", "huber_loss", "gelu"),
]


@pytest.mark.parametrize("name", MODELS)
def test_layers_and_their_gradients_pass_on_our_kernels(name):
    op = entries(torch.float32)[f"nn.functional.{name}"]
    assert check(op, most=3, form="backward") == ("passed", "")


@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        *[("float32", form) for form in ("backward", "inplace", "out")],
        *[("float16", "strided"), ("int64", "plain"), ("bool", "plain")],
    ],
)
def test_a_seeded_sample(dtype, form):
    ops = entries(getattr(torch, dtype))
    names = random.Random(f"{dtype} {form}").sample([n for n in IN_THE_TABLE if n in ops], 20)
    outcomes = {name: check(ops[name], getattr(torch, dtype), 2, form) for name in names}
    assert not {name: why for name, (how, why) in outcomes.items() if how in ("wrong", "error")}
    assert sum(how == "passed" for how, _ in outcomes.values()) >= 15


def test_a_wrong_kernel_is_found():
    op = entries(torch.float32)["sin"]
    original, op.op = op.op, lambda x: x.sin() * (1.001 if x.is_npu else 1)
    try:
        assert check(op, most=2)[0] == "wrong"
    finally:
        op.op = original
