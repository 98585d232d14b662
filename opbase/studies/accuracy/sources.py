"""The files of the data folder, with the chip that each was measured on."""

from pathlib import Path
from typing import NamedTuple

from opbase.core.chips import load_chip
from opbase.frontends.msprof.profile import read_profile
from opbase.runtime.operators.registry import Frozen
from opbase.studies.calibration.calibrate import clock_setting
from opbase.studies.replay import Replay, replay


class Source(NamedTuple):
    name: str
    chip: str
    weight: float  # in the fit of the shipped chips
    samples: int  # how many of its launches that fit draws
    settings: Frozen = ()  # in which the measured card differs from the stock chip

    @property
    def title(self) -> str:
        return Path(self.name).name

    def path(self, folder: Path) -> Path:
        return folder / f"{self.name}.csv"

    def replay(self, folder: Path, at_its_clock: bool = False) -> Replay:
        """`at_its_clock` takes the clock from the file's counters instead of the datasheet."""
        chip = load_chip(self.chip, dict(self.settings))
        if not at_its_clock:
            return replay(self.path(folder), chip)
        profile = read_profile(self.path(folder))
        return replay(profile, load_chip(chip, clock_setting([profile], chip)))


TABLES = (
    Source("gemm-910b2", "ascend910b2", 1.4, 200),
    Source("attention-910b2", "ascend910b2", 1.0, 90),
    Source("cube-910b2", "ascend910b2", 1.0, 60),
    Source("vector-910b2", "ascend910b2", 0.8, 100),
)
PROFILES = (
    Source("profiles/transformer-910b4", "ascend910b4", 0.9, 50),
    Source("profiles/cnn-910b2", "ascend910b2", 0.3, 30),
)
# No figure of the 910B's cores or memory was fitted to these.
OTHER_TABLES = (
    Source("inference-910b2", "ascend910b2", 0, 0),
    Source("w8a8-910b2", "ascend910b2", 0, 0),
    Source("experts-910b2", "ascend910b2", 0, 0),
    Source("kernels-950pr", "ascend950pr", 0, 0),
)
_SLOW_910A = (("cores", 30), ("clock", "900 MHz"))
OTHER_PROFILES = (
    Source("profiles/moe-decode-910c", "ascend910c", 0, 0),
    Source("profiles/bert-910a", "ascend910a", 0, 0, _SLOW_910A),
    Source("profiles/resnet50-910a", "ascend910a", 0, 0, _SLOW_910A),
)
FUSED_COLLECTIVES = Source("fused-collectives-910b2", "ascend910b2", 0, 0)
LADDERS = Source("ladders-910b1", "ascend910b1", 0.9, 9)
TILINGS = Source("tilings-int8", "ascend910b2", 0, 0)
COLLECTIVES = Source("collectives-a3", "ascend910c", 0, 0)
