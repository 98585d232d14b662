"""What `tbe.common.platform` tells of the current chip."""

from opbase.core.errors import OpbaseError
from opbase.runtime.device import current_device


def set_current_compile_soc_info(*_: object, **__: object) -> None:
    """The simulated device decides the chip."""


def get_soc_spec(key: str) -> int:
    buffers = current_device().chip.buffers
    names = ("UB", "L1", "L0A", "L0B", "L0C")
    sizes: dict[str, int] = {f"{name}_SIZE": getattr(buffers, name.lower()) for name in names}
    if key not in sizes:
        raise OpbaseError(f"opbase's get_soc_spec knows {', '.join(sizes)}, but not {key}")
    return sizes[key]
