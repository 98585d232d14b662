"""`opbase calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opbase.cli import options
from opbase.cli.replay import ChipSettings, RequiredChip, chip_settings
from opbase.core.files import check_output
from opbase.core.inputs import note_input


def command(
    profiles: Annotated[
        list[Path], Argument(metavar="PROFILE.csv", help="Measurements from one card.")
    ],
    chip: RequiredChip,
    out: Annotated[
        Path | None,
        Option("--out", metavar="CHIP.yaml", dir_okay=False, help="Write the fitted chip file."),
    ] = None,
    settings: ChipSettings = None,
    as_json: options.JsonOption = False,
) -> None:
    from opbase.core.shipped import find_file
    from opbase.reporting.silicon.calibration import (
        CALIBRATED_CHIP,
        print_calibration,
        write_chip_file,
    )
    from opbase.studies.calibration.calibrate import calibrate as fit

    base = find_file("configs", chip)
    for path in (base, *profiles):
        note_input(path)
    if out is not None:
        check_output(out, CALIBRATED_CHIP)
    result = fit(profiles, base, chip_settings(settings))
    if out is not None:
        write_chip_file(result, base, out)
    if as_json:
        options.print_json(result.to_json())
    else:
        print_calibration(result, out)
