"""Happens-before order among streams and the host, by vector clocks."""

from collections.abc import Mapping

Ticks = Mapping[int, int]  # for each stream, a count of its tasks
HOST = -1


class Timeline:
    """A stream or the host. `seen` counts the tasks of each other stream that it comes after.

    `seen` is replaced and never changed, so that accesses and events can share it.
    """

    def __init__(self, number: int, label: str) -> None:
        self.number, self.label = number, label
        self.tick = 0
        self.seen: Ticks = {}

    def is_after(self, ticks: Ticks) -> bool:
        for number in ticks:
            if number != self.number and self.seen.get(number, 0) < ticks[number]:
                return False
        return True

    def follow(self, ticks: Ticks) -> None:
        later = {n: tick for n, tick in ticks.items() if tick > self.seen.get(n, 0)}
        if later:
            self.seen = {**self.seen, **later}

    def position(self) -> Ticks:
        """Everything that comes before this timeline's next task."""
        return {**self.seen, self.number: self.tick}
