"""Questions about a kernel's own Python: how it uses its names, and where it goes on."""

import dis
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_IDLE = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "POP_TOP", "POP_EXCEPT")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_BETWEEN_ROUNDS = ("JUMP_BACKWARD", "END_FOR", "POP_TOP", "POP_ITER", "EXTENDED_ARG", "NOT_TAKEN")
_ON_NAMES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_ON_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ON_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ARITHMETIC = ("BINARY_OP", "COMPARE_OP", "UNARY_", "EXTENDED_ARG")
_Span = tuple[tuple[int, int], tuple[int, int]]  # the line and column of its start and of its end


class IdentityTest(NamedTuple):
    """An `is` or an `is not`."""

    line: int
    has_number: bool  # written out as one of its operands
    names: list[str]  # if its operands are only arithmetic on these and on numbers


class Code:
    def __init__(self, code: CodeType) -> None:
        self._inner = [code_of(each) for each in code.co_consts if isinstance(each, CodeType)]
        bytecode: Any = dis.Bytecode(code)
        self._instructions: list[dis.Instruction] = [*bytecode]
        self._handlers = bytecode.exception_entries
        self._positions = {each.offset: n for n, each in enumerate(self._instructions)}
        self.reads_later = cache(self._reads_later)
        self.header_name = cache(self._header_name)

    def _reads_later(self, offset: int, name: str, after_loop: bool = False) -> bool:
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

    def is_in_for_statement(self, offset: int) -> bool:
        """Whether the instruction asks for the next item of a `for`, and of no comprehension."""
        instruction = self._instructions[self._at(offset)]
        if instruction.opname != "FOR_ITER":
            return instruction.opname == "SEND"  # of a `yield from`
        last = self._positions[instruction.argval] - 1
        while self._instructions[last].opname in _BETWEEN_ROUNDS:
            last -= 1
        return self._instructions[last].opname not in _COLLECTING

    def _header_name(self, offset: int) -> list[str]:
        """The variable, or the dotted name of the call, that the `for` at `offset` goes through."""
        position = self._at(offset)
        while position and self._instructions[position].opname.endswith(("_ITER", "_ARG")):
            position -= 1
        return self._callee(position) or _names_loaded(self._instructions[position])[-1:]

    def calls_around(self, offset: int) -> set[str]:
        """The functions that the instruction at `offset` calls or prepares, and "raise"."""
        own, found = self._at(offset), set()
        for position, each in enumerate(self._instructions[own:], own):
            if self._encloses(position, own):
                found.update(["raise"] if "RAISE" in each.opname else self._callee(position)[-1:])
        return found

    @cached_property
    def identity_tests(self) -> list[IdentityTest]:
        """Those of the functions inside it have no names, since they have their own frames."""
        tests = [test._replace(names=[]) for code in self._inner for test in code.identity_tests]
        for position, test in enumerate(self._instructions):
            if test.opname != "IS_OP":
                continue
            parts, last = self._operands(position), self._instructions[position - 1]
            constants = [part.argval for part in parts if part.opname in _ON_CONSTANTS]
            is_plain = all(isinstance(constant, int | float) for constant in constants) and all(
                part.opname.startswith((*_ON_NAMES, *_ON_CONSTANTS, *_ARITHMETIC)) for part in parts
            )
            names = [name for part in parts if is_plain for name in _names_loaded(part)]
            if is_plain and sum(dis.stack_effect(part.opcode, part.arg) for part in parts) == 1:
                # Newer Pythons load the first name together with one from before the test.
                names += _names_loaded(self._instructions[position - len(parts) - 1])[-1:]
            has_number = last.opname in _ON_CONSTANTS and type(last.argval) in (int, float)
            tests.append(IdentityTest(self._line(position) or 0, has_number, names))
        return tests

    @cached_property
    def used_beyond_appending(self) -> set[str]:
        """The names and attributes that it, or a function inside it, reads for another purpose."""
        used = set[str]().union(*[code.used_beyond_appending for code in self._inner])
        for load, then in pairwise(self._instructions):
            if then.opname not in _ON_ATTRIBUTES or then.argval not in ("append", "extend"):
                used.update([load.argval] if load.opname in _ON_ATTRIBUTES else _names_loaded(load))
        return used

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

    def _callee(self, position: int) -> list[str]:
        """The parts of a dotted name all start where their call does."""
        span = self._span(position)
        if span is None or not self._instructions[position].opname.startswith("CALL"):
            return []
        return [
            part.argval
            for part in self._operands(position)
            if part.opname.startswith(_ON_NAMES + _ON_ATTRIBUTES)
            and (own := self._span(self._positions[part.offset]))
            and own[0] == span[0]
        ]

    def _operands(self, position: int) -> list[dis.Instruction]:
        earlier = enumerate(self._instructions[:position])
        return [each for number, each in earlier if self._encloses(position, number)]

    def _encloses(self, outer: int, inner: int) -> bool:
        """In the source text."""
        around, own = self._span(outer), self._span(inner)
        return bool(around and own and around[0] <= own[0] and own[1] <= around[1])

    def _span(self, position: int) -> _Span | None:
        line, end_line, column, end_column = self._instructions[position].positions or [None] * 4
        if line is None or end_line is None or column is None or end_column is None:
            return None
        return (line, column), (end_line, end_column)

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


def _names_loaded(instruction: dis.Instruction) -> list[str]:
    if not instruction.opname.startswith(_ON_NAMES):
        return []
    return [*instruction.argval] if isinstance(instruction.argval, tuple) else [instruction.argval]


code_of = lru_cache(maxsize=256)(Code)
