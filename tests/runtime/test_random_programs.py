"""Random programs on several streams, with exactly the waits that they need."""

from typing import NamedTuple

import numpy as np
import pytest

import opbase as ob

SHAPE = (3, 8, 8)  # three matrices
VIEWS = [
    np.s_[:4, :4],
    np.s_[4:, 4:],
    np.s_[2:6, 2:6],
    np.s_[::2, ::2],
    np.s_[1::2, ::2],
    np.s_[::2, 1::2],
    np.s_[4:, :4],
]


class Step(NamedTuple):
    stream: int
    target: tuple
    sources: list  # two are added, and one is copied by DMA
    waits: list  # for these earlier steps


def elements(view):
    return set(np.arange(np.prod(SHAPE)).reshape(SHAPE)[view].ravel())


def generate(rng, length=16):
    """The order that is needed is worked out from plain sets of elements."""
    steps, ancestors, latest = [], [], {}
    for number in range(length):
        target, *sources = [
            (int(rng.integers(3)), *VIEWS[rng.integers(len(VIEWS))])
            for _ in range(rng.integers(2, 4))
        ]
        stream = int(rng.integers(4))
        known = ancestors[latest[stream]].copy() if stream in latest else set()
        waits = []
        for earlier in reversed(range(number)):
            other = steps[earlier]
            pairs = [(target, view) for view in (other.target, *other.sources)]
            pairs += [(view, other.target) for view in sources]
            if earlier not in known and any(elements(a) & elements(b) for a, b in pairs):
                waits.append(earlier)
                known |= ancestors[earlier]
        steps.append(Step(stream, target, sources, waits))
        ancestors.append(known | {number})
        latest[stream] = number
    return steps


def run(steps, start, values=True, dropped=None):
    with ob.Device(values=values):
        memory, streams = ob.from_numpy(start), [ob.create_stream() for _ in range(4)]
        events = [ob.create_event() for _ in steps]
        for number, (stream, target, sources, waits) in enumerate(steps):
            with ob.on_stream(streams[stream]):
                for earlier in waits:
                    if (number, earlier) != dropped:
                        ob.stream_wait_event(None, events[earlier])
                if len(sources) == 2:
                    ob.ops.add(*[memory[view] for view in sources], out=memory[target])
                else:
                    ob.memcpy_d2d_async(memory[target], memory[sources[0]])
                ob.record_event(events[number])
        return memory.numpy() if values else None


@pytest.mark.parametrize("seed", range(20))
def test_it_equals_serial_execution_and_needs_every_wait(seed):
    rng = np.random.default_rng(seed)
    steps, start = generate(rng), rng.integers(-99, 99, SHAPE, np.int32)
    serial = start.copy()
    for step in steps:
        serial[step.target] = sum(serial[view] for view in step.sources)
    np.testing.assert_array_equal(run(steps, start), serial)
    waits = [(number, earlier) for number, step in enumerate(steps) for earlier in step.waits]
    assert waits
    for wait in waits:
        with pytest.raises(ob.OpbaseError) as raised:
            run(steps, start, values=False, dropped=wait)
        assert raised.value.status == ob.Status.RACE
