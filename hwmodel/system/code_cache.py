"""The cores' instruction caches, which hold the code of the latest few operators."""

from hwmodel.program.timing import CacheState


class CodeCache:
    """Until it first overflows nothing misses: a program is taken to have run before."""

    def __init__(self, operators: int) -> None:
        self._capacity = operators
        self._held: dict[str, None] = {}  # the least recently used first

    def launch(self, operator: str, state: CacheState) -> CacheState:
        """`state`, marked if the operator's code has to be fetched."""
        held = self._held
        held.pop(operator, None)
        held[operator] = None
        if len(held) <= self._capacity:
            return state
        del held[next(iter(held))]
        return state._replace(is_code_cold=True)
