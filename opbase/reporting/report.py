"""`ob.report`."""

from collections.abc import Mapping
from pathlib import Path

from opbase.core.errors import OpbaseError
from opbase.frontends.result import RunResult, VariantResult, result_of
from opbase.reporting.runs.printing import print_run
from opbase.runtime.device import Device
from opbase.runtime.distributed.cluster import Cluster


def report(
    devices: Device | Cluster | Mapping[str, Device | Cluster],
    out: str | Path | None = None,
    name: str = "run",
) -> None:
    """Prints what `opbase run` would, and writes the pictures and `report.html` into `out`.

    Several devices, by name, are compared as variants. Work that is still queued finishes first.
    """
    named = dict(devices) if isinstance(devices, Mapping) else {"default": devices}
    if not named or not all(isinstance(each, Device | Cluster) for each in named.values()):
        raise OpbaseError(
            f"report needs a Device, a Cluster, or a dict of them by name, not {devices!r}"
        )
    variants = {str(key): _finished(str(key), device) for key, device in named.items()}
    result = RunResult(name, next(iter(named.values())).chip, variants)
    if out is not None:
        from opbase.reporting.outputs import write_run

        write_run(result, out)
    print_run(result)


def _finished(name: str, run: Device | Cluster) -> VariantResult:
    devices = run.devices if isinstance(run, Cluster) else [run]
    for device in devices:
        device.finish()
    return result_of(name, devices)
