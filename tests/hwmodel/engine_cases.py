"""Seeded kernels whose use of memory is what varies: sharing, re-reading, halos and gathers."""

import random

import numpy as np

import opbase as ob
import opbase.tile as tk
from opbase.runtime.operators.registry import operator_class


def rows_kernel(rng, megabytes):
    """Each task combines some rows, which it may share with its neighbours or with all tasks."""
    width = rng.choice([512, 2048, 3000, 8192, 16384])
    steps = rng.choice([1, 2, 5, 16, 40])
    tasks = min(max(round(megabytes * 2**19 / width / steps), 1), 20_000 // steps)
    rows, slots, passes = tasks * steps, rng.randint(1, 3), rng.choice([1, 1, 2])
    group, extra, cores = rng.choice([2, 7, 60]), rng.choice([0, 0, 2, 8]), rng.choice([1, 1, 1, 3])
    pattern, row_of = rng.choice(
        [
            ("own rows", lambda i, k: i * steps + k),
            ("interleaved", lambda i, k: k * tasks + i),
            ("shared first row", lambda i, k: tk.select(k == 0, 0, i * steps + k)),
            ("rows of a group", lambda i, k: i // group * steps + k),
            ("cyclic", lambda i, k: i % (tasks // 3 + 1) * steps + k),
            ("halo", lambda i, k: i * max(steps // 2, 1) + k),
            ("scattered", lambda i, k: (i * steps + k) * 7919 % (rows // 2 + 1)),
            ("rotated", lambda i, k: i // group * steps + (k + i) % steps),
        ]
    )
    stores_each = rng.random() < 0.3

    def kernel(x, out):
        for i in tk.grid(tasks, cores=tk.chip().vector_cores // cores):
            total = tk.full(tk.UB(), (width,), 0.0, tk.f16)
            for _ in tk.loop(passes):
                for k in tk.loop(steps):
                    row = tk.copy(x[row_of(i, k)], tk.UB(slots))
                    tk.add(total, row, out=total)
                    for _ in range(extra):
                        tk.exp(total, out=total)
                    if stores_each:
                        tk.copy(total, out[i * steps + k])
            if not stores_each:
                tk.copy(total, out[i])

    name = f"{pattern}, {tasks}×{passes}×{steps} rows of {width}, {slots} slots, {extra} exp"
    return f"{name}, {stores_each=}, 1/{cores} of the cores", kernel, [(rows, width)], (rows, width)


def tiles_kernel(rng, megabytes):
    """Adds two matrices tile by tile, by rows or by columns, and perhaps again after a barrier."""
    height, width = rng.choice([(8, 1024), (64, 128), (128, 48), (30, 208)])
    cols = rng.choice([1024, 4096, 5000])
    rows = max(round(megabytes * 2**19 / 3 / cols), 1)
    by_columns, slots, rounds = rng.random() < 0.4, rng.randint(1, 2), rng.choice([1, 1, 2])
    down, across = -(-rows // height), -(-cols // width)

    def kernel(x, y, out):
        for round_ in range(rounds):
            if round_:
                tk.barrier()
            for p, q in tk.grid(*((across, down) if by_columns else (down, across))):
                place = (q, p) if by_columns else (p, q)
                a = tk.copy(x.tiles(height, width)[place], tk.UB(slots))
                b = tk.copy((out if round_ else y).tiles(height, width)[place], tk.UB(slots))
                tk.copy(tk.add(a, b, out=tk.UB(slots)), out.tiles(height, width)[place])

    name = f"{rows}×{cols} in tiles of {height}×{width}, {by_columns=}, {slots=}, {rounds=}"
    return name, kernel, [(rows, cols)] * 2, (rows, cols)


def matmul_kernel(rng, megabytes):
    """A plain tiled matmul, in either order."""
    k = rng.choice([256, 1024, 2000])
    side = max(round((k * k + megabytes * 2**19) ** 0.5 - k), 16)
    m, n = (max(round(side * rng.uniform(0.3, 1.5)), 16) for _ in range(2))
    tile, slots, by_columns = rng.choice([64, 128]), rng.randint(1, 2), rng.random() < 0.5
    down, across = -(-m // 128), -(-n // 256)

    def kernel(a, b, out):
        for p, q in tk.grid(*((across, down) if by_columns else (down, across))):
            i, j = (q, p) if by_columns else (p, q)
            result = out.tiles(128, 256)[i, j]
            acc = tk.alloc(tk.L0C(), result.shape, tk.f32)
            for s in tk.loop(-(-k // tile)):
                left = tk.copy(a.tiles(128, tile)[i, s], tk.L1(slots))
                right = tk.copy(b.tiles(tile, 256)[s, j], tk.L1(slots))
                depth = 1 if tile == 128 else slots
                tk.mmad(
                    acc, tk.copy(left, tk.L0A(depth)), tk.copy(right, tk.L0B(depth)), init=s == 0
                )
            tk.copy(acc, result)

    return (
        f"matmul {m}×{n}×{k} by {tile}, {by_columns=}, {slots=}",
        kernel,
        [(m, k), (k, n)],
        (m, n),
    )


def random_chain(seed, l2_megabytes):
    """Built-in operators that read each other's results, on tensors of about L2's size in all."""
    rng = random.Random(seed)
    cols = rng.choice([1024, 2048, 3000])
    rows = round(l2_megabytes * 2**19 * rng.uniform(0.1, 0.9) / cols)
    steps = [(rng.choice(["add", "relu", "softmax", "matmul"]), rng.random()) for _ in range(5)]

    def launch():
        weight = ob.create_tensor((cols, cols), "float16")
        tensors = [ob.create_tensor((rows, cols), "float16")]
        for name, which in steps:
            others = {"add": [tensors[int(which * len(tensors))]], "matmul": [weight]}
            tensors.append(getattr(ob.ops, name)(tensors[-1], *others.get(name, [])))
            ob.synchronize()

    return f"{rows}×{cols}: {', '.join(name for name, _ in steps)}", launch


def random_launch(seed, l2_megabytes):
    """A name, and a function that launches the kernel. Its data is 1/30 to 3 times L2."""
    rng = random.Random(seed)
    make = rng.choice([rows_kernel, rows_kernel, tiles_kernel, matmul_kernel])
    name, kernel, inputs, output = make(rng, l2_megabytes * 3 / 90 ** (rng.random() ** 1.5))

    def launch():
        tensors = [ob.create_tensor(shape, "float16") for shape in inputs]
        ob.launch_kernel(kernel, *tensors, out=ob.create_tensor(output, "float16"))

    return name, launch


def both_engines(launch, chip):
    """For the fast engine and then the event engine: the kernels' time, and their DDR bytes."""
    figures = []
    for exact in (False, True):
        with ob.Device(chip, values=False, exact=exact, sanitize=False) as device:
            launch()
            ob.synchronize()
        timings = [span.timing for span in device.trace.kernels]
        moved = sum(timing.ddr_read_bytes + timing.ddr_write_bytes for timing in timings)
        figures.append((device.trace.device_us, moved))
    return figures


def operator_launches(name, sizes):
    """The operator's benchmark cases of these sizes: each size, and a function to launch it."""
    operator = operator_class(name)
    for size, example in operator.benchmarks(np.random.default_rng(0)).items():

        def launch(example=example):
            described = [
                (x.shape, x.dtype.name) if isinstance(x, np.ndarray) else (x, operator.dtypes[0])
                for x in example.inputs
            ]
            inputs = [ob.create_tensor(*each) for each in described]
            getattr(ob.ops, name)(*inputs, tiling=example.tiling, **example.attrs)

        if size in sizes:
            yield size, launch
