"""How closely the fast engine agrees with the event engine, in time and in DDR bytes."""

import sys
from pathlib import Path

import numpy as np

import opbase as ob
from opbase.runtime.operators.registry import operator_classes

sys.path.append(str(Path(__file__).parents[1]))
from tests.hwmodel.engine_cases import both_engines, operator_launches, random_chain, random_launch

# Small caches, so that kernels overflow them soon. The figure is the cache's size in MiB.
CHIPS = (("ascend910b2", 24), ("ascend910b4", 32), ("ascend910a", 32), ("ascend310p3", 16))


def random_cases(make, seeds):
    for seed in seeds:
        name, megabytes = CHIPS[seed % len(CHIPS)]
        yield *make(seed, megabytes), ob.load_chip(name, {"sram.size": megabytes << 20})


def operator_cases():
    for name in operator_classes():
        for size, launch in operator_launches(name, ("small", "ragged")):
            yield f"{name}, {size}", launch, "ascend910b2"


def compare(title, cases):
    found = []
    for name, launch, chip in cases:
        try:
            fast, event = np.add(both_engines(launch, chip), (1e-9, 1))
        except ob.OpbaseError as error:
            print(f"  skipped {name}: {error}")
            continue
        found.append(fast / event - 1)
        if abs(found[-1]).max() > 0.1:
            print(f"  {found[-1][0]:+.1%} in time, {found[-1][1]:+.1%} in bytes: {name}")
    for what, off in zip(("time", "DDR bytes"), abs(np.array(found)).T, strict=True):
        print(
            f"{title}, {what}: {len(off)} cases, {np.mean(off <= 0.05):.1%} within 5%, "
            f"{np.mean(off <= 0.1):.1%} within 10%, worst {off.max():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    compare("Random kernels", random_cases(random_launch, range(1000, 1120)))
    compare("Operators", operator_cases())
    compare("Chains of five operators", random_cases(random_chain, range(1000, 1016)))
