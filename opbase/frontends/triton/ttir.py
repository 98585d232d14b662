"""Reads the text of Triton's IR, whose bindings show too little of it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from opbase.core.layout import Shape
from opbase.core.source import Source

_NOWHERE = Source("", 0)
_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_RESULTS = re.compile(r"((?:%[\w$.-]+(?::\d+)?(?:, )?)+) = ")
_NAME = re.compile(r'"?([\w.]+)"?')
_TRAILING_LOCATION = re.compile(r" loc\((#loc\d*|unknown)\)$")
_INNER_LOCATION = re.compile(r' loc\((?:[^()"]|"[^"]*"|\((?:[^()"]|"[^"]*"|\([^()]*\))*\))*\)')
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(.*)>")


class Type(NamedTuple):
    """A scalar has no `shape`. The element of a pointer is what it points to."""

    element: str
    shape: Shape | None = None
    is_pointer: bool = False


@dataclass(eq=False)
class Block:
    label: str = ""
    arguments: list[str] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                for block in region:
                    yield from block.walk()


@dataclass(eq=False)
class Op:
    name: str
    results: list[str]
    text: str  # what follows the name, with its regions left out
    regions: list[list[Block]] = field(default_factory=list)
    source: Source = _NOWHERE

    @property
    def operands(self) -> list[str]:
        """For `scf` loops, only what they take from outside."""
        return _VALUE.findall(re.sub(r'%[\w$.-]+ = |"[^"]*"', "", self.text))

    @property
    def bound(self) -> list[str]:
        """The names that a loop's head binds."""
        return re.findall(r"(%[\w$.-]+) = ", self.text)

    @property
    def type(self) -> Type:
        """Of its only result, for the operations that end with that."""
        return parse_type(re.split(r" -> | to | : ", self.text)[-1].strip("()"))

    @property
    def operand_types(self) -> list[Type]:
        """For the operations that list them."""
        listed = re.split(r" -> | to ", self.text.rsplit(" : ", 1)[1])[0]
        return [*map(parse_type, listed.strip("()").split(", "))]

    @property
    def string(self) -> str:
        """Its first quoted text."""
        return _unescaped(self.text.split('"')[1])

    @property
    def keyword(self) -> str:
        """The first word, such as a comparison's predicate."""
        return re.split(r"[ ,]", self.text.strip())[0]

    def attribute(self, name: str, default: str = "") -> str:
        found = re.search(rf'\b{name} = ("[^"]*"|array<[^>]*>|[^\s,}}]+)', self.text)
        return found[1].strip('"') if found else default

    def numbers(self, name: str) -> list[int]:
        return [int(n) for n in re.findall(r"-?\d+", self.attribute(name).partition(":")[2])]


@dataclass(eq=False, repr=False)
class Module:
    functions: dict[str, list[Block]]
    entry: str
    parameters: list[Type]  # of the entry
    text: str

    @property
    def name(self) -> str:
        return self.entry.strip('"')

    def walk(self) -> Iterator[Op]:
        return (op for blocks in self.functions.values() for block in blocks for op in block.walk())


@cache
def parse_type(text: str) -> Type:
    if text.startswith("!tt.ptr<"):
        return parse_type(re.sub(r", \d+$", "", text[8:-1]))._replace(is_pointer=True)
    if text.startswith("<"):  # a block pointer, as its own operations write it
        return parse_type(f"!tt.ptr{text}")
    if tensor := _TENSOR.fullmatch(text):
        return parse_type(tensor[2])._replace(shape=tuple(map(int, tensor[1].split("x")[:-1])))
    return Type(text)


def parse(text: str, library: str) -> Module:
    """An operation's source is its innermost line that is not in the folder `library`."""
    lines = [line.strip() for line in text.splitlines()]
    locations = dict(line.split(" = ", 1) for line in lines if line.startswith("#loc"))
    root = Op("root", [], "", [[Block()]])
    open_ops, sources = [root], _Sources(locations, library)
    for whole in lines:
        if not whole or whole.startswith("#"):
            continue
        location = _TRAILING_LOCATION.search(whole)
        line = _INNER_LOCATION.sub("", whole)
        if line.startswith("^"):
            _start_block(open_ops[-1].regions[-1], line.split("  //")[0])
            continue
        if line.startswith("}"):
            op = open_ops.pop()
            op.text += line.lstrip("})").rstrip("({ ") if " : " in line else ""
        else:
            op = _parse_op(line)
            open_ops[-1].regions[-1][-1].ops.append(op)
        if line.endswith("{"):
            op.regions.append([Block()])
            open_ops.append(op)
        if location:
            op.source = sources.of(location[1]) or op.source
    _inherit_sources(root)
    return _module(root.regions[0][0].ops[0], text)


def _parse_op(line: str) -> Op:
    results: list[str] = []
    if defined := _RESULTS.match(line):
        line = line[defined.end() :]
        for name, _, count in (result.partition(":") for result in defined[1].split(", ")):
            results += [f"{name}#{n}" for n in range(int(count))] if count else [name]
    name_of_op = _NAME.match(line)
    assert name_of_op is not None
    return Op(name_of_op[1], results, line[name_of_op.end() :].rstrip("({ "))


def _start_block(region: list[Block], line: str) -> None:
    if region[-1].ops or region[-1].label:
        region.append(Block())
    region[-1].label, region[-1].arguments = re.split(r"[(:]", line)[0], _VALUE.findall(line)


def _inherit_sources(parent: Op) -> None:
    for block in (block for region in parent.regions for block in region):
        latest = parent.source
        for op in block.ops:
            latest = op.source = op.source if op.source.line else latest
            _inherit_sources(op)


def _module(module: Op, text: str) -> Module:
    functions, entry, types = {}, "", []
    for function in module.regions[0][0].ops:
        name = symbol_of(function)
        functions[name] = function.regions[0]
        functions[name][0].arguments = re.findall(r"(%[\w$.-]+): ", function.text)
        if function.keyword == "public":
            entry, types = name, re.findall(r"%[\w$.-]+: ([^\s,)]+)", function.text)
    return Module(functions, entry, [*map(parse_type, types)], text)


def symbol_of(op: Op) -> str:
    found = re.search(r'@("[^"]*"|[\w$.]+)', op.text)
    assert found is not None
    return found[1]


def _unescaped(text: str) -> str:
    """MLIR doubles a backslash, and writes other odd bytes as one and two hexadecimal digits."""
    escape = re.compile(rb"\\(?:([0-9A-F]{2})|\\)")
    return escape.sub(lambda m: bytes.fromhex((m[1] or b"5C").decode()), text.encode()).decode()


class _Sources:
    def __init__(self, locations: dict[str, str], library: str) -> None:
        self._locations, self._library = locations, library
        self.of = cache(self._find)

    def _find(self, alias: str) -> Source | None:
        location = self._locations.get(alias, "")
        if place := re.match(r'loc\("(.*)":(\d+):\d+', location):
            file = _unescaped(place[1])
            return None if file.startswith(self._library) else Source(file, int(place[2]))
        return next(filter(None, map(self.of, re.findall(r"#loc\d*", location))), None)
