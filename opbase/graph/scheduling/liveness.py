"""Which buffers nothing but the queued launches refers to."""

import weakref
from collections.abc import Callable, Iterable, MutableSequence
from dataclasses import replace

from opbase.graph.scheduling.dependencies import is_barrier
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor

_BUFFER_FIELDS = [name for name in Buffer.__slots__ if name != "__weakref__"]


def buffers_of(launches: Iterable[Launch]) -> list[Buffer]:
    """Each once, in order of first use."""
    return list(
        {
            tensor.buffer: None
            for launch in launches
            for tensor in (*launch.inputs, *launch.outputs, *getattr(launch, "scratch", ()))
        }
    )


def is_whole(tensor: Tensor) -> bool:
    """Writing it leaves nothing of what its buffer held."""
    return tensor.nbytes == tensor.buffer.size and tensor.layout.is_contiguous


def moved(launch: Launch, move: Callable[[Tensor], Tensor]) -> Launch:
    """The same launch on other tensors."""
    inputs, outputs = [*map(move, launch.inputs)], [*map(move, launch.outputs)]
    if is_barrier(launch):
        return replace(launch, inputs=inputs, outputs=outputs)
    return Launch(launch.compiled, inputs, outputs, launch.source)


def find_dead(launches: MutableSequence[Launch]) -> set[Buffer]:
    """The buffers that the program can no longer reach. Only `launches` may hold its launches.

    It lets go of every buffer and sees which survive. Stand-ins take the place of the others.
    """
    originals = buffers_of(launches)
    numbers = {id(buffer): number for number, buffer in enumerate(originals)}
    stand_ins = [_stand_in(buffer) for buffer in originals]
    references = [weakref.ref(buffer) for buffer in originals]
    own_tensors: list[list[Tensor]] = [[] for _ in originals]

    def to_stand_in(tensor: Tensor) -> Tensor:
        number = numbers[id(tensor.buffer)]
        own_tensors[number].append(Tensor(stand_ins[number], tensor.layout, tensor.offset))
        return own_tensors[number][-1]

    rebuilt = [moved(launch, to_stand_in) for launch in launches]
    launches.clear()
    originals.clear()
    dead = set()
    for reference, stand_in, tensors in zip(references, stand_ins, own_tensors, strict=True):
        survivor = reference()
        if survivor is None:
            dead.add(stand_in)
            continue
        survivor.block, stand_in.block = stand_in.block, None
        for tensor in tensors:
            tensor.buffer = survivor
    launches.extend(rebuilt)
    return dead


def _stand_in(buffer: Buffer) -> Buffer:
    """It takes over the memory, so that the original's finaliser frees nothing."""
    stand_in = Buffer.__new__(Buffer)
    for name in _BUFFER_FIELDS:
        setattr(stand_in, name, getattr(buffer, name))
    buffer.block = None
    return stand_in
