"""Keeps `torch.compile` from tracing the simulator itself."""

from typing import Any

from torch._C._dynamo import eval_frame

_SKIP = eval_frame._FrameAction.SKIP


def untraced(callable_: Any) -> Any:
    """A call ends the traced graph, and runs as plain Python with all that it calls.

    `torch.compiler.disable` does the same, but takes seconds to load.
    """
    function = getattr(callable_, "func", callable_)
    function = function if hasattr(function, "__code__") else type(function).__call__
    if hasattr(function, "__code__"):
        strategy = eval_frame._FrameExecStrategy(_SKIP, _SKIP)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
        vars(function)["_torchdynamo_disable"] = True
    return callable_
