"""What a device has found out about the PyTorch program that ran on it."""

from opbase.frontends import modules
from opbase.frontends.result import HostFallback, VariantResult
from opbase.frontends.torch.context import context_of, npu
from opbase.runtime.device import Device


def host_fallbacks(device: Device | None = None) -> list[str]:
    """The operators that had no kernel for their arguments, and so ran on the host."""
    return sorted(context_of(device or npu()).fallback_calls)


def module_costs(device: Device | None = None) -> list[modules.ModuleCost]:
    """Time and memory for each module, of the work that has finished by the host's time."""
    device = device or npu()
    device.memory_stats()  # which counts what the script has dropped since its last call
    tracker = context_of(device).modules
    return modules.module_costs(device.trace, tracker.marks, tracker.known)


def add_to(variant: VariantResult, device: Device) -> None:
    context = context_of(device)
    variant.host_fallbacks = {
        name: HostFallback(calls, context.fallback_reasons[name])
        for name, calls in context.fallback_calls.most_common()
    }
    variant.modules = module_costs(device)
    variant.trace.spans += modules.module_ranges(variant.trace, context.modules.marks)
    variant.notes += context.notes
    variant.notes += [line for report in context.graph_reports for line in report.splitlines()]
    variant.assumed += [
        f"unknown values at {line} were taken to be 0" for line in context.assumed_at
    ]
