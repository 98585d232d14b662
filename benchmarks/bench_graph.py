"""What the scheduler and graph mode cost to simulate, in SimPy timeouts an operator."""

import gc
import random

from yardstick import best_of, report, timeout_seconds

import opbase as ob

OPERATORS = 10_000
LIMIT = 3_000_000 // OPERATORS


def chain(count):
    x = ob.create_tensor([1024], "float16")
    for _ in range(count):
        x = ob.ops.add(x, x)
    return x


def random_graph(count):
    """Each operator reads two of 32 live tensors, and replaces one."""
    choose = random.Random(0)
    live = [ob.create_tensor([256, 256], "float16") for _ in range(32)]
    for _ in range(count):
        operator = choose.choice([ob.ops.add, ob.ops.mul, ob.ops.matmul])
        live[choose.randrange(32)] = operator(choose.choice(live), choose.choice(live))
    return live


def rows_of_one_tensor(count):
    x = ob.create_tensor([count, 256], "float16")
    for row in range(count):
        ob.ops.exp(x[row], out=x[row])
    return x


def eagerly(program, count):
    with ob.Device(values=False):
        program(count)
        ob.synchronize()


def as_graph(program, count, replays=1):
    with ob.Device(values=False):
        with ob.Graph() as graph:
            _outputs = program(count)
        for _ in range(replays):
            graph.replay()
        ob.synchronize()


def main():
    timeout = timeout_seconds()

    def cost(run, program, count):
        return best_of(lambda: run(program, count), before=gc.collect) / timeout / count

    report("a chain of small launches", cost(eagerly, chain, OPERATORS), 50, "timeouts")
    for run, program in (
        (eagerly, random_graph),
        (eagerly, rows_of_one_tensor),
        (as_graph, chain),
        (as_graph, random_graph),
    ):
        name = f"{program.__name__} {run.__name__}".replace("_", " ")
        each = cost(run, program, OPERATORS)
        report(f"{name}, 10,000 operators", each, LIMIT, "timeouts")
        growth = cost(run, program, 3 * OPERATORS) / each
        report("  an operator of 30,000 against one of 10,000", growth, 1.5, "times")
    once, often = (best_of(lambda n=n: as_graph(random_graph, 500, n)) for n in (1, 101))
    each = (often - once) / 100 / 500 / timeout
    report("a captured operator in each replay", each, 50, "timeouts")


if __name__ == "__main__":
    main()
