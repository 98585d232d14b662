"""Triton kernels beside Triton's own interpreter. It needs the torch and triton extras."""

import multiprocessing
import time
from functools import cache
from importlib.util import find_spec
from itertools import product

from yardstick import best_of, report, timeout_seconds

if not (find_spec("triton") and find_spec("torch")):
    raise SystemExit(print("skipped: it needs the torch and triton extras"))

import torch
import triton
import triton.language as tl
from triton.runtime import JITFunction, interpreter

import opbase as ob
import opbase.torch
import opbase.triton
from opbase.frontends.triton.compiler import forget_modules
from opbase.runtime.launch.compiler import forget_compiled


@triton.jit
def matmul(a, b, c, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    n = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, N, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + m * N + k[None, :], (m < N) & (k[None, :] < N), 0.0)
        right = tl.load(b + k[:, None] * N + n, (k[:, None] < N) & (n < N), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + m * N + n, total.to(tl.float16), (m < N) & (n < N))


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * width + at, at < width, -float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(out + tl.program_id(0) * width + at, powers / tl.sum(powers), at < width)


def interpreter_seconds(kernel, grid, *arguments):
    """In a process of its own, since it patches `triton.language` for good."""

    def run():
        wrapped = cache(interpreter.InterpretedFunction)
        JITFunction.__call__ = lambda self, *args, **named: wrapped(self.fn)(*args, **named)
        start = time.process_time()
        wrapped(kernel.fn).run(*arguments, grid=grid, warmup=False)
        seconds.value = time.process_time() - start

    forking = multiprocessing.get_context("fork")
    seconds, child = forking.Value("d"), forking.Process(target=run)
    child.start()
    child.join()
    return seconds.value


def cold_seconds(job, values):
    """With nothing remembered: Triton's front end, the translation and the run."""

    def run():
        with ob.Device(values=values):
            job()

    return best_of(run, before=lambda: (forget_modules(), forget_compiled()))


def with_values(name, kernel, grid, tensors, *numbers):
    def job():
        *inputs, out = tensors
        result = torch.empty_like(out, device="npu")
        kernel[grid](*[x.npu() for x in inputs], result, *numbers)
        result.cpu()

    ours, theirs = cold_seconds(job, True), interpreter_seconds(kernel, grid, *tensors, *numbers)
    report(f"{name}: {ours:.2f} s, the interpreter {theirs:.2f} s", ours / theirs, 0.2, "×")


def timed(kernel, **blocks):
    def grid(meta):
        return triton.cdiv(4096, meta["BM"]), triton.cdiv(4096, meta["BN"])

    tensors = [torch.empty(4096, 4096, dtype=torch.half, device="npu") for _ in range(3)]
    kernel[grid](*tensors, 4096, **blocks)


def autotuned():
    sizes = product((32, 64, 96, 128, 256), (32, 64, 96, 128, 256), (64, 128))
    configs = [triton.Config({"BM": m, "BN": n, "BK": k}) for m, n, k in sizes]
    timed(triton.autotune(configs, key=["N"])(matmul))


if __name__ == "__main__":
    torch.set_num_threads(1)
    squares = [torch.randn(1024, 1024).half() for _ in range(3)]
    with_values("1024³ matmul", matmul, (8, 8), squares, 1024, 128, 128, 64)
    rows = [torch.randn(4096, 1024) for _ in range(2)]
    with_values("4096 × 1024 softmax", softmax, (4096,), rows, 1024, 1024)
    timeout = timeout_seconds()
    seconds = cold_seconds(lambda: timed(matmul, BM=128, BN=256, BK=128), False)
    report("time a 4096³ matmul", seconds / timeout, 100_000, "timeouts")
    seconds = cold_seconds(autotuned, False)
    report("autotune it, 50 configs", seconds / timeout, 5_000_000, "timeouts")
