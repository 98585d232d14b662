"""The runtime's own speed: timing only, with the sanitiser on."""

from functools import partial

import numpy as np
from yardstick import best_of, report, timeouts

import opbase as ob


def small():
    return ob.create_tensor([1024], "float16")


def chain(count):
    x = small()
    for _ in range(count):
        x = ob.ops.add(x, x)


def independent(count):
    a, b = small(), small()
    for _ in range(count):
        ob.ops.add(a, b)


def whole_protocol(count):
    a, b, c = small(), small(), small()
    for _ in range(count):
        op = ob.create_op("add")
        ob.set_input(op, 0, a)
        ob.set_input(op, 1, b)
        ob.set_output(op, 0, c)
        ob.launch_op(op)
        ob.destroy_op(op)


def four_streams(count):
    a, lanes = small(), [(ob.create_stream(), small()) for _ in range(4)]
    for number in range(count):
        stream, out = lanes[number % 4]
        ob.ops.add(a, a, out=out, stream=stream)


def views(count, axis):
    """Two streams write alternate rows, or columns, of one matrix and never synchronise."""
    matrix = ob.create_tensor([count, 256] if axis == 0 else [256, count], "float16")
    a, streams = ob.create_tensor([256], "float16"), [ob.create_stream(), ob.create_stream()]
    for number in range(count):
        part = matrix[number] if axis == 0 else matrix[:, number]
        ob.ops.add(a, a, out=part, stream=streams[number % 2])


def streams(count):
    a, matrix = small(), ob.create_tensor([count, 1024], "float16")
    for number in range(count):
        ob.ops.add(a, a, out=matrix[number], stream=ob.create_stream())


def uploads(count):
    """The host never waits for the kernels, so what it drops stays in use."""
    values = np.zeros(1024, np.float16)
    for _ in range(count):
        ob.ops.relu(ob.from_numpy(values))


def cost(program, count):
    def job():
        with ob.Device(values=False):
            program(count)
            ob.synchronize()

    return timeouts(job)


def layers(ranks):
    with ob.Cluster(ranks=ranks, values=False, identical=True) as cluster:
        for _ in cluster:
            x, w = (ob.create_tensor([4096, 4096], "float16") for _ in range(2))
            for _ in range(40):
                x = ob.ops.matmul_all_reduce(ob.ops.all_reduce(ob.ops.matmul(x, w)), w)


def main():
    for name, program in {
        "a chain through ob.ops": chain,
        "independent launches through ob.ops": independent,
        "create_op to destroy_op": whole_protocol,
        "launches on four streams": four_streams,
    }.items():
        few, many = cost(program, 2000), cost(program, 20_000)
        report(f"{name}, a launch", many / 20_000, 20, "timeouts")
        report(f"{name}, ten times as many", many / few, 12, "times")
    for name, program, count in (
        ("rows of one buffer", partial(views, axis=0), 1000),
        ("columns of one buffer", partial(views, axis=1), 1000),
        ("an upload for each launch", uploads, 500),
        ("a stream for each launch", streams, 190),
    ):
        ratio = cost(program, 10 * count) / cost(program, count)
        report(f"{name}, ten times as many", ratio, 12, "times")
    ratio = best_of(lambda: layers(64)) / best_of(lambda: layers(8))
    report("64 identical ranks against 8", ratio, 2, "times")


if __name__ == "__main__":
    main()
