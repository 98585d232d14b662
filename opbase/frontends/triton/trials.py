"""Times a call without running it, so that tuning leaves the tensors and the timeline alone."""

from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure

from hwmodel.program.timing import CacheState
from opbase.core.errors import OpbaseError
from opbase.frontends.triton.calls import Call
from opbase.runtime.launch.compiler import SteeringData, steering_data
from opbase.runtime.launch.launch import Launch
from opbase.runtime.launch.steering import Forecast, assumptions
from opbase.tile.checks.capacity import BufferOverflow


def data_for(call: Call, launch: Launch) -> SteeringData:
    """What would steer the launch if it were the next. With values, the host waits for it."""
    compiled, device = launch.compiled, call.device
    if not compiled.steering:
        return ()
    if not device.values:
        device.flush()
        steering = Forecast().advance(launch)
        assumptions(compiled, steering.operands, call.source, device.launches.may_guess)
        return steering.data()
    device.synchronize()
    tensors = call.operands.tensors
    return steering_data(
        (n, tensors[n].buffer.contents.flat(*tensors[n].region)) for n in compiled.steering
    )


def time_us(call: Call) -> float:
    """Of the kernel alone, with none of its operands in L2, as Triton's autotuner measures it."""
    launch = call.launch()
    timed = launch.compiled.timed_for(data_for(call, launch))
    cold = CacheState((0.0,) * len(timed.program.operands), 0.0, timed.chip.sram.size)
    return timed.timing(cold).duration_us


def bench(call: Call, config: Any) -> list[float]:
    """In milliseconds, for the autotuner. What the compiler would refuse takes for ever."""
    if conflicts := call.named.keys() & config.kwargs.keys():
        raise OpbaseError(f"{', '.join(sorted(conflicts))} is both an argument and autotuned")
    call = call.configured(config.all_kwargs())
    if config.pre_hook:
        config.pre_hook(dict(call.named))
    with call.explaining_faults():
        try:
            return [time_us(call) / 1000] * 3
        except (BufferOverflow, CompileTimeAssertionFailure):
            return [float("inf")] * 3
