"""Benchmarks count in bare SimPy timeouts, timed in the same run, so that machines compare."""

import time

import simpy


def best_of(job, rounds=3, before=None):
    """The least CPU seconds that the job takes. `before` runs first each time, untimed."""
    times = []
    for _ in range(rounds):
        if before:
            before()
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return min(times)


def timeout_seconds(count=100_000):
    def tick(env):
        for _ in range(count):
            yield env.timeout(1)

    def job():
        env = simpy.Environment()
        env.process(tick(env))
        env.run()

    return best_of(job) / count


def timeouts(job, rounds=3, before=None):
    """`best_of` in timeouts. They are timed before and after, since a slow one would flatter."""
    unit = timeout_seconds(30_000)
    return best_of(job, rounds, before) / min(unit, timeout_seconds(30_000))


def report(name, measured, limit, unit):
    verdict = "ok" if measured <= limit else "OVER"
    print(f"{name:<58} {measured:>12,.6g} of {limit:>9,} {unit:<9} {verdict}")
