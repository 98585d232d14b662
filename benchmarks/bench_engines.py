"""How closely the fast engine agrees with the event engine, in time and in DDR bytes.

Given the folder of measurements of docs/accuracy.md, it scores both against silicon instead.
"""

import sys
from pathlib import Path

import numpy as np

import opbase as ob
from hwmodel.system.kernel import TimedProgram
from opbase.runtime.operators.registry import operator_classes
from opbase.studies.accuracy.sources import PROFILES, TABLES
from opbase.studies.calibration.samples import samples_of, thinned, usable_rows
from opbase.studies.replay import as_timed

sys.path.append(str(Path(__file__).parents[1]))
from tests.hwmodel.engine_cases import both_engines, operator_launches, random_chain, random_launch

# Small caches, so that kernels overflow them soon. The figure is the cache's size in MiB.
CHIPS = (("ascend910b2", 24), ("ascend910b4", 32), ("ascend910a", 32), ("ascend310p3", 16))
MOST_INSTRUCTIONS, DRAWN = 100_000, 40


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


def score(source, folder):
    """Mean errors on launches drawn evenly by weight from those that the event engine runs soon."""
    replayed = source.replay(folder)
    samples = samples_of(replayed, usable_rows(replayed))
    samples = thinned([s for s in samples if s.timed.instructions <= MOST_INSTRUCTIONS], DRAWN)
    times = np.array(
        [
            [
                as_timed(engine.timing(s.cache_state), s.event_timer)
                for engine in (s.timed, TimedProgram(s.timed.program, s.timed.chip, exact=True))
            ]
            for s in samples
        ]
    )
    errors = abs(times / [[s.measured_us] for s in samples] - 1)
    fast, event = np.average(errors, axis=0, weights=[s.weight for s in samples])
    apart = abs(times[:, 0] / times[:, 1] - 1)
    print(
        f"| `{Path(source.name).name}` | {len(samples)} | {fast:.1%} | {event:.1%} "
        f"| {apart.mean():.1%} | {apart.max():.1%} |",
        flush=True,
    )


if __name__ == "__main__" and sys.argv[1:]:
    for source in (*TABLES, *PROFILES):
        score(source, Path(sys.argv[1]))
elif __name__ == "__main__":
    compare("Random kernels", random_cases(random_launch, range(2000, 2100)))
    compare("Operators", operator_cases())
    compare("Chains of five operators", random_cases(random_chain, range(2000, 2012)))
