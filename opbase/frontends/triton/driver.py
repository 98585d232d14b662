"""What Triton, and the scripts that use it, ask of a device's driver."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from triton.backends.driver import DriverBase
from triton.testing import do_bench as triton_do_bench

from opbase.frontends.triton.compiler import TARGET
from opbase.runtime.device import current_device

_CACHE_CLEARING_BYTES = 192 << 20  # as in the real driver


class Driver(DriverBase):
    def __init__(self) -> None:
        self.utils = self

    @classmethod
    def is_active(cls) -> bool:
        return True

    def map_python_to_cpp_type(self, name: str) -> str:
        return name

    def get_current_target(self) -> Any:
        return TARGET

    def get_arch(self) -> str:
        return str(TARGET.arch)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import_module("opbase.frontends.torch.backend").install()
        return import_module("torch").device("npu", 0)

    def get_device_interface(self) -> Any:
        return import_module("torch").npu

    def get_benchmarker(self) -> Callable[..., Any]:
        return do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        torch, device = import_module("torch"), self.get_active_torch_device()
        return torch.empty(_CACHE_CLEARING_BYTES // 4, dtype=torch.int32, device=device)

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()

    def get_aicore_num(self) -> int:
        return current_device().chip.cores

    def get_aivector_core_num(self) -> int:
        return current_device().chip.vector_cores

    def get_device_properties(self, device: object) -> dict[str, int]:
        cubes, vectors = self.get_aicore_num(), self.get_aivector_core_num()
        return {"max_shared_mem": 1, "num_aicore": cubes, "num_vectorcore": vectors}


def do_bench(fn: Callable[[], object], warmup: float = 0, rep: float = 0, *a: Any, **k: Any) -> Any:
    """A simulated call has no noise to average out, so one repetition stands for all."""
    return triton_do_bench(fn, 0, 0, *a, **k)


def do_bench_npu(
    funcs: Any, warmup: int = 0, active: int = 0, clear_l2_cache: bool = False, **options: Any
) -> float | list[float]:
    """The kernels' own milliseconds, as the profiler reports them."""
    if isinstance(funcs, list):
        times: Any = [do_bench_npu(each, 0, 0, clear_l2_cache, **options) for each in funcs]
        return times if len(times) > 1 else times[0]  # type: ignore[no-any-return]
    device, name = current_device(), options.get("target_kernel_name") or ""
    funcs()
    if clear_l2_cache:
        Driver().get_empty_cache_for_benchmark().zero_()
    device.synchronize()
    earlier = len(device.trace.kernels)
    funcs()
    device.synchronize()
    return sum(s.duration_us for s in device.trace.kernels[earlier:] if name in s.name) / 1000
