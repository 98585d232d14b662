"""Statistics of the device's memory, in bytes."""

from hwmodel.spec.units import format_size
from opbase.frontends.torch.context import context_of
from opbase.frontends.torch.torch_npu.npu.devices import DeviceLike, simulated


def memory_allocated(device: DeviceLike = None) -> int:
    return simulated(device).memory_stats().live


def memory_reserved(device: DeviceLike = None) -> int:
    return simulated(device).memory_stats().reserved


def _peaks(device: DeviceLike) -> tuple[int, int]:
    """Allocated and reserved. The run's own peak stays as it is when a script resets these."""
    ours = simulated(device)
    ours.memory_stats()
    context, samples = context_of(ours), ours.machine.trace.memory
    seen, live, reserved = context.peaks
    for sample in samples[seen:]:
        live, reserved = max(live, sample.live_bytes), max(reserved, sample.reserved_bytes)
    context.peaks = len(samples), live, reserved
    return live, reserved


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _peaks(device)[0]


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _peaks(device)[1]


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    ours = simulated(device)
    now = ours.memory_stats()
    context_of(ours).peaks = len(ours.machine.trace.memory), now.live, now.reserved


reset_max_memory_allocated = reset_peak_memory_stats


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    return {
        "allocated_bytes.all.current": memory_allocated(device),
        "allocated_bytes.all.peak": max_memory_allocated(device),
        "reserved_bytes.all.current": memory_reserved(device),
        "reserved_bytes.all.peak": max_memory_reserved(device),
    }


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    return "\n".join(f"{name}: {format_size(size)}" for name, size in memory_stats(device).items())


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    total = simulated(device).chip.ddr.size
    return total - memory_reserved(device), total


def empty_cache() -> None:
    """As on hardware, it waits for the device before it gives idle memory back."""
    device = simulated()
    device.synchronize()
    with device.lock:
        device.memory.release_idle()
