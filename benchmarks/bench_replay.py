"""Replay and calibration of a real training step: `bench_replay.py [PROFILE.csv CHIP]`."""

import sys
import tempfile
from pathlib import Path

from yardstick import best_of, report, timeout_seconds

from opbase.runtime.launch.compiler import forget_compiled
from opbase.studies.calibration.calibrate import calibrate
from opbase.studies.replay import replay

USUAL = Path(__file__).parents[2] / "shared/silicon/profiles/transformer-910b4.csv"


def main(path=USUAL, chip="ascend910b4"):
    if not Path(path).exists():
        print(f"skipped: there is no {path}")
        return
    # One unit is what a second would be on a machine that does a million timeouts in it.
    unit = timeout_seconds() * 1e6

    def seconds(job, rounds=2):
        return best_of(job, rounds, before=forget_compiled) / unit

    once = seconds(lambda: replay(path, chip).predicted_us)
    report("replay a training step", once, 5, "scaled s")
    report("calibrate to it", seconds(lambda: calibrate([path], chip), 1), 40, "scaled s")
    header, _, rows = Path(path).read_text(encoding="utf-8").partition("\n")
    with tempfile.TemporaryDirectory() as folder:
        longer = Path(folder) / "ten_steps.csv"
        longer.write_text(f"{header}\n{rows * 10}", encoding="utf-8")
        ratio = seconds(lambda: replay(longer, chip).predicted_us, 1) / once
    report("replay ten steps, against one", ratio, 10, "times")


if __name__ == "__main__":
    main(*sys.argv[1:])
