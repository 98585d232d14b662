"""The framework that a script runs under on each device, and what its calls cost the host."""

from weakref import WeakKeyDictionary

from opbase.core.frameworks import Framework, FrameworkLike, load_framework
from opbase.runtime.device import Device

_frameworks: WeakKeyDictionary[Device, Framework] = WeakKeyDictionary()


def set_framework(device: Device, framework: FrameworkLike) -> None:
    _frameworks[device] = load_framework(framework)


def dispatch_us(device: Device, is_triton: bool = False) -> float:
    """What an eager call, or a Triton launch, costs the host beyond the runtime's launch."""
    if device not in _frameworks:
        set_framework(device, "torch")
    framework, chip = _frameworks[device], device.chip
    call_us = framework.triton_call if is_triton else None
    return max((framework.call_us(chip) if call_us is None else call_us) - chip.host.launch, 0.0)
