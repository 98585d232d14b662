"""Matmuls and convolutions, with nothing remembered from an earlier run."""

import resource
import time
from functools import partial

import numpy as np
from yardstick import report, timeouts

import opbase as ob
from opbase.runtime.launch.compiler import forget_compiled

CHIP = "ascend910b2"


def run(model, exact=False):
    with ob.Device(CHIP, values=False, exact=exact):
        model()
        ob.synchronize()


def tensor(*shape):
    return ob.create_tensor(shape, "float16")


def matmul(m, n, k):
    ob.ops.matmul(tensor(m, k), tensor(k, n))


def convolve(x, features, kernel, stride=1):
    weight = tensor(features, x.shape[1], kernel, kernel)
    return ob.ops.conv2d(
        x, weight, tensor(features), stride=stride, padding=kernel // 2, activation="relu"
    )


def resnet50(batch=32):
    x = convolve(tensor(batch, 3, 224, 224), 64, 7, 2)
    x = ob.ops.max_pool2d(x, kernel_size=3, stride=2, padding=1)
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            step = 1 if block else stride
            shortcut = x if block else convolve(x, 4 * width, 1, step)
            inner = convolve(convolve(x, width, 1), width, 3, step)
            x = ob.ops.add(convolve(inner, 4 * width, 1), shortcut)
    ob.ops.avg_pool2d(x, kernel_size=7)


def wall_seconds(job):
    """BLAS has several threads, so its CPU time would flatter whatever is compared with it."""
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def values_against_numpy(size, dtype):
    rng = np.random.default_rng(0)
    wide = [rng.standard_normal((size, size), np.float32) for _ in range(2)]
    ours, theirs = [], []
    for _ in range(3):
        forget_compiled()
        with ob.Device(CHIP):
            a, b = (ob.from_numpy(x.astype(dtype)) for x in wide)
            ours.append(wall_seconds(lambda a=a, b=b: ob.ops.matmul(a, b).numpy()))
        theirs.append(wall_seconds(lambda: wide[0] @ wide[1]))
    return min(ours) / min(theirs)


def main():
    for name, job, limit in (
        ("matmul 4096³, timing", partial(run, partial(matmul, 4096, 4096, 4096)), 5_000),
        ("matmul 4096³, exact", partial(run, partial(matmul, 4096, 4096, 4096), True), 800_000),
        ("matmul 16384³, timing", partial(run, partial(matmul, 16384, 16384, 16384)), 50_000),
        ("matmul 1009x1511x2003, timing", partial(run, partial(matmul, 1009, 1511, 2003)), 20_000),
        (
            "conv2d 32x64x56x56, 3x3",
            partial(run, lambda: convolve(tensor(32, 64, 56, 56), 64, 3)),
            100_000,
        ),
        ("ResNet-50, batch 32, timing", partial(run, resnet50), 1_000_000),
    ):
        rounds = 3 if limit > 100_000 else 30  # a few milliseconds are easily disturbed
        report(name, round(timeouts(job, rounds, forget_compiled)), limit, "timeouts")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    report("peak memory of all of the above", round(peak / 1e6), 150, "MB")
    report(
        "matmul 4096³ float16, values",
        round(values_against_numpy(4096, "float16"), 2),
        1.2,
        "x NumPy",
    )


if __name__ == "__main__":
    main()
