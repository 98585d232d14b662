"""Two questions about a kernel's own Python: which names it reads later, and where it goes on."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any

_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_IDLE = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "POP_TOP", "POP_EXCEPT")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


class Code:
    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self._instructions: list[dis.Instruction] = [*bytecode]
        self._handlers = bytecode.exception_entries
        self._positions = {each.offset: n for n, each in enumerate(self._instructions)}

    def reads_later(self, offset: int, name: str, after_loop: bool = False) -> bool:
        """Whether some path from the instruction at `offset` reads the name before assigning it.

        `after_loop` follows only the way out of the `for` statement there.
        """
        start = self._at(offset)
        pending, seen = self._successors(start)[-1 if after_loop else 0 :], set()
        while pending:
            if (position := pending.pop()) in seen:
                continue
            seen.add(position)
            access = self._access(position, name)
            if access == "LOAD":
                return True
            if access is None:
                pending += self._successors(position)
        return False

    def line_of_store(self, offset: int, name: str) -> int | None:
        """The first assignment to a name after `offset`."""
        for position in range(self._at(offset), len(self._instructions)):
            if self._access(position, name) == "STORE":
                return self._line(position)
        return None

    def header_names(self, offset: int) -> list[str]:
        """The globals in the head of the `for` statement at `offset`."""
        position, names = self._at(offset), []
        first_line = self._line(position) or 0
        while position and (self._line(position := position - 1) or first_line) >= first_line:
            if self._instructions[position].opname == "LOAD_GLOBAL":
                names.append(self._instructions[position].argval)
        return names

    def jumps_out(self, entered: int, left: int) -> bool:
        """Whether the `with` block was left by `continue`, `break` or `return`.

        A block that ends by itself goes on as it would after a swallowed exception.
        """
        body = self._instructions[self._at(entered) + 1].offset
        handler = next((h.target for h in self._handlers if h.start <= body < h.end), None)
        if handler is None or any(
            h.target == handler and h.start <= left < h.end for h in self._handlers
        ):
            return False
        position = self._positions[handler]
        if self._instructions[position + 1].opname != "WITH_EXCEPT_START":
            return False
        while self._instructions[position].opcode not in _JUMPS:
            position += 1
        return self._sequel(self._successors(position)[-1]) != self._sequel(self._at(left) + 1)

    def _sequel(self, position: int) -> list[tuple[str, Any]]:
        """What runs up to the next branch. The compiler may have made copies of it."""
        sequel = []
        for _ in self._instructions:
            instruction = self._instructions[position]
            if instruction.opname not in _IDLE + _ALWAYS_JUMP:
                sequel.append((instruction.opname, instruction.argval))
            if len(successors := self._successors(position)) != 1:
                break
            position = successors[0]
        return sequel

    def _at(self, offset: int) -> int:
        """A frame may stand on an instruction's inline cache."""
        while offset not in self._positions:
            offset -= 2
        return self._positions[offset]

    def _line(self, position: int) -> int | None:
        positions = self._instructions[position].positions
        return None if positions is None else positions.lineno

    def _successors(self, position: int) -> list[int]:
        instruction = self._instructions[position]
        target = [self._positions[instruction.argval]] if instruction.opcode in _JUMPS else []
        return target if instruction.opname in _ALWAYS_JUMP + _ENDS else [position + 1, *target]

    def _access(self, position: int, name: str) -> str | None:
        """Newer Pythons join two accesses in one instruction, as in STORE_FAST_LOAD_FAST."""
        instruction = self._instructions[position]
        words = instruction.opname.split("_")
        if {"FAST", "DEREF", "CLOSURE", "GLOBAL"}.isdisjoint(words):
            return None
        names = (
            instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        )
        kinds = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
        return next((kind for kind, own in zip(kinds, names, strict=False) if own == name), None)


code_of = lru_cache(maxsize=256)(Code)
