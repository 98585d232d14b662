"""Reports on what a Python program ran."""

from collections.abc import Mapping
from pathlib import Path

from opbase.core.errors import OpbaseError
from opbase.frontends.result import RunResult, VariantResult
from opbase.reporting.tables import print_run
from opbase.runtime.device import Device


def report(
    devices: Device | Mapping[str, Device], out: str | Path | None = None, name: str = "run"
) -> None:
    """Prints what `opbase run` would, and writes the pictures and `report.html` into `out`.

    Several devices, by name, are compared as variants. Work that is still queued finishes first.
    """
    named = dict(devices) if isinstance(devices, Mapping) else {"default": devices}
    if not named or not all(isinstance(device, Device) for device in named.values()):
        raise OpbaseError(f"report needs a Device, or a dict of them by name, not {devices!r}")
    variants = {str(key): _finished(str(key), device) for key, device in named.items()}
    result = RunResult(name, next(iter(named.values())).chip, variants)
    if out is not None:
        from opbase.reporting.outputs import write_run

        write_run(result, out)
    print_run(result)


def _finished(name: str, device: Device) -> VariantResult:
    with device.lock:
        device.flush()
        device.drain()
    verified = not device.mismatches if device.values and device.check else None
    return VariantResult(
        name, device.now_us, device.trace, device.memory.peak_bytes, verified, device.mismatches
    )
