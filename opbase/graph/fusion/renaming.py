"""Gives each value of a result that is overwritten a buffer of its own, so that it can be fused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from opbase.graph.scheduling.liveness import is_whole
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor


def renamed(launches: Sequence[Launch], made: set[Buffer]) -> tuple[list[Launch], set[Buffer]]:
    """The launches, and the new buffers. The last value of each result stays in the old one."""
    overwrites = Counter(t.buffer for launch in launches for t in launch.outputs if is_whole(t))
    if all(count == 1 or buffer not in made for buffer, count in overwrites.items()):
        return list(launches), set()
    current: dict[Buffer, Buffer] = {}
    versions, result = set(), []

    def as_current(tensor: Tensor) -> Tensor:
        buffer = current.get(tensor.buffer)
        return tensor if buffer is None else Tensor(buffer, tensor.layout, tensor.offset)

    for launch in launches:
        inputs = [*map(as_current, launch.inputs)]
        for buffer in [t.buffer for t in launch.outputs if t.buffer in made and is_whole(t)]:
            overwrites[buffer] -= 1
            current.pop(buffer, None)
            if overwrites[buffer]:
                current[buffer] = Buffer(buffer.device, buffer.size, "ddr", launch.source)
                versions.add(current[buffer])
        result.append(replace(launch, inputs=inputs, outputs=[*map(as_current, launch.outputs)]))
    return result, versions
