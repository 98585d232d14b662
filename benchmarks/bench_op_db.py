"""PyTorch's own operator tests (`op_db`) on the simulated npu, against the CPU.

    python benchmarks/bench_op_db.py [NAME...] [--dtype float32] [--samples N] [--form FORM]

An entry passes if each of its samples gives the CPU's result, with no host fallback. One that only
makes views or empty tensors is counted apart. In 16 bits, the CPU's float32 result is right too.
It exits with 1 if any result is wrong.
"""

import argparse
import random
import sys
import warnings
from collections import defaultdict
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import opbase as ob
import opbase.torch

# Relative, and absolute as a share of the result's typical size, or of 1 if that is larger.
TOLERANCES = {
    torch.float32: (1e-4, 3e-5),
    torch.float16: (5e-3, 5e-3),
    torch.bfloat16: (4e-2, 4e-2),
}
HALVES = (torch.float16, torch.bfloat16)
# Their results are random or uninitialised, so only shapes and dtypes compare.
UNPREDICTABLE = (
    *("empty", "new_empty", "rand", "bernoulli", "multinomial", "normal", "uniform", "cauchy"),
    *("exponential", "geometric", "log_normal", "resize_", "resize_as_", "svd_lowrank"),
    *("pca_lowrank", "nn.functional.rrelu", "nn.functional.fractional_max_pool"),
)
# Their second result is a position, which may be any of those that hold an equal value.
TIED = ("sort", "topk", "kthvalue", "median", "nanmedian", "mode")
# With gradients too, through the in-place and `out=` overloads, or on inputs with gaps or with
# their axes in another order. The last two forms also compare the results' order of axes.
FORMS = ("plain", "backward", "inplace", "out", "strided", "transposed", "channels_last")
ORDERS = {
    "transposed": lambda rank: range(rank)[::-1],
    "channels_last": lambda rank: [0, *range(2, rank), 1],
}
OUTCOMES = ("passed", "no kernel needed", "random", "host fallback", "error", "wrong")


def entries(dtype):
    return {op.full_name: op for op in op_db if dtype in op.supported_dtypes("cpu")}


def to_npu(value):
    """With the same strides and offset, on a copy of the whole storage."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return "npu"
    if not isinstance(value, torch.Tensor):
        return value
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to("npu")
    view = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    return view.detach().requires_grad_(value.requires_grad)


def stored_as(form, value):
    if not isinstance(value, torch.Tensor) or value.ndim < 2:
        return value
    order = ORDERS[form](value.ndim)
    return value.permute(*order).contiguous().permute(*map(order.index, range(value.ndim)))


def widened(value):
    """A copy, in float32 if it is in 16 bits."""
    if not isinstance(value, torch.Tensor):
        return value
    dtype = torch.float32 if value.dtype in HALVES else value.dtype
    return value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)


def order_of(tensor):
    return sorted((n for n, size in enumerate(tensor.shape) if size > 1), key=tensor.stride)


def results_of(op, arguments, form):
    first, args, kwargs = arguments
    if form == "inplace" and op.inplace_variant:
        return [op.inplace_variant(first, *args, **kwargs), first]
    results = op(first, *args, **kwargs)
    if form == "out" and op.supports_out:
        out = tree_map(torch.zeros_like, results)
        op(first, *args, **kwargs, out=out)
        return tree_leaves(out)
    results = tree_leaves(results)
    outputs = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    inputs = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not outputs:
        return results
    seeds = [torch.arange(y.numel()).cos().reshape(y.shape).to(y) for y in outputs]
    return [*results, *torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)]


def compare(got, expected, dtype, values=True):
    if not isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, equal_nan=True)
        return
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (
        f"{list(got.shape)} {got.dtype} instead of {list(expected.shape)} {expected.dtype}"
    )
    if not values:
        return
    got, expected, rtol, atol = got.detach().cpu(), expected.detach(), 0, 0
    if expected.is_floating_point() or expected.is_complex():
        rtol, atol = max(TOLERANCES.get(each, (1e-4, 1e-5)) for each in (dtype, expected.dtype))
        sizes = expected.to_dense().abs().double().nan_to_num(0, 0).flatten()
        atol *= max(sizes.median().item(), 1) if sizes.numel() else 1
    torch.testing.assert_close(got, expected, rtol=rtol, atol=atol, equal_nan=True)


def is_unpredictable(op, sample):
    is_dropout = "dropout" in op.name or sample.kwargs.get("dropout_p")
    return bool(op.name.startswith(UNPREDICTABLE) or is_dropout or "multi_head" in op.name)


def check_sample(op, sample, dtype, form):
    """The outcome, and a few words on it."""
    with ob.Device() as device:
        try:
            sample = sample.noncontiguous() if form == "strided" else sample
            arguments = (sample.input, sample.args, sample.kwargs)
            if form in ORDERS:
                arguments = tree_map(partial(stored_as, form), arguments)
            ours = tree_map(to_npu, arguments)
            precise = tree_map(widened, arguments) if dtype in HALVES else None
            expected = results_of(op, arguments, form)
        except Exception:
            return None, ""  # a sparse input, or one that the CPU refuses
        try:
            got = results_of(op, ours, form)
            torch.npu.synchronize()
        except Exception as error:
            return "error", f"{type(error).__name__}: {error}"
        has_kernels, fallbacks = bool(device.trace.kernels), opbase.torch.host_fallbacks()
        is_random = is_unpredictable(op, sample)
        try:
            assert len(got) == len(expected)
            for number, pair in enumerate(zip(got, expected, strict=True)):
                is_tied = number and op.name in TIED and not sample.kwargs.get("stable")
                is_tied = is_tied and sample.input.unique().numel() < sample.input.numel()
                try:
                    compare(*pair, dtype, values=not (is_random or is_tied))
                except AssertionError:
                    if precise is None:
                        raise
                    # The CPU rounds the steps of some operators, and the statistics of norms.
                    is_statistic = number and "_norm" in op.name
                    wide = results_of(op, tree_map(widened, precise), form)[number]
                    compare(pair[0], wide if is_statistic else wide.to(pair[1].dtype), dtype)
                if form in ORDERS and isinstance(pair[1], torch.Tensor) and pair[1].numel():
                    assert order_of(pair[0]) == order_of(pair[1]), (
                        f"strides {pair[0].stride()} instead of {pair[1].stride()}"
                    )
        except ob.OpbaseError as error:
            return "error", str(error)
        except (AssertionError, TypeError, AttributeError) as error:
            return "wrong", f"{error} for {sample.summary()}"
    if fallbacks:
        return "host fallback", ", ".join(fallbacks)
    return "random" if is_random else "passed" if has_kernels else "no kernel needed", ""


def check(op, dtype=torch.float32, most=None, form="plain"):
    """The worst outcome among an entry's samples, or among a seeded choice of `most`."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        needs_grad = form == "backward" and op.supports_autograd
        samples = [*op.sample_inputs("cpu", dtype, requires_grad=needs_grad)]
        samples = random.Random(0).sample(samples, min(most or len(samples), len(samples)))
        found = {}
        for sample in samples:
            outcome, words = check_sample(op, sample, dtype, form)
            found.setdefault(outcome, words)
    if "passed" in found:  # its other samples may be empty, or have no dropout
        found = {key: words for key, words in found.items() if key != "no kernel needed"}
    worst = max(found.keys() - {None}, key=OUTCOMES.index, default=None)
    return worst, found.get(worst, "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, help="at most this many of each entry")
    parser.add_argument("--form", choices=FORMS, default="plain")
    options = parser.parse_args()
    dtype, by_outcome = getattr(torch, options.dtype), defaultdict(list)
    for name, op in entries(dtype).items():
        if options.names and name not in options.names:
            continue
        outcome, words = check(op, dtype, options.samples, options.form)
        by_outcome[outcome].append(name)
        if words:
            print(f"{outcome}: {name}: {' '.join(words.split())[:500]}", flush=True)
    print(*[f"{outcome}: {len(by_outcome[outcome])}" for outcome in OUTCOMES], sep="; ")
    return bool(by_outcome["wrong"])


if __name__ == "__main__":
    sys.exit(main())
