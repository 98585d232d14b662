"""What follows from Triton's IR alone: who uses each value, and which pointers are written."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from opbase.frontends.triton.ttir import Block, Module, Op, symbol_of

VIEWS = (
    "tt.broadcast",
    "tt.expand_dims",
    "tt.trans",
    "tt.reshape",
    "tensor.extract_slice",
    "tt.split",
)
ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas")
_READS, _WRITES = ("tt.load", "ascend.index_select_simd"), ("tt.store", *ATOMICS)


class Accessed(NamedTuple):
    elements: tuple[str, ...]
    is_written: bool


class Uses:
    """Names repeat in sibling regions, so a value is known by what made it."""

    def __init__(self, module: Module) -> None:
        self.inputs: dict[Op, list[Key]] = {}
        self.users: dict[Key, list[Op]] = defaultdict(list)
        self.block_of: dict[Op | Block, Block] = {}
        self.owner_of: dict[Block, Op] = {}
        self._module = module
        for blocks in module.functions.values():
            self._read(blocks, {})

    def _read(self, region: list[Block], outer: "dict[str, Key]") -> None:
        names = dict(outer)
        for block in region:
            self.block_of[block] = block
            names |= {name: (block, n) for n, name in enumerate(block.arguments)}
            for op in block.ops:
                self.block_of[op], self.inputs[op] = block, [names[name] for name in op.operands]
                for key in self.inputs[op]:
                    self.users[key].append(op)
                if op.name in ("scf.for", "scf.while"):
                    op.regions[0][0].arguments = op.bound
                for inner in op.regions:
                    self.owner_of |= dict.fromkeys(inner, op)
                    self._read(inner, names)
                names |= {name: (op, n) for n, name in enumerate(op.results)}

    def final_users(self, key: "Key", through: tuple[str, ...]) -> Iterator[tuple[Op, "Key"]]:
        for user in self.users[key]:
            if user.name in through:
                yield from self.final_users((user, 0), through)
            else:
                yield user, key

    def precedes(self, key: "Key", op: Op) -> bool:
        """Whether the value has been made by the time of `op`."""
        maker, block = key[0], self.block_of[key[0]]
        if (outer := self._in_block(op, block)) is None:
            return False
        return isinstance(maker, Block) or block.ops.index(maker) < block.ops.index(outer)

    def is_dead_after(self, key: "Key", op: Op) -> bool:
        """Whether nothing reads the value after `op`, or after the region that holds `op` began.

        What may be a view of the value, and is made only where it is used, counts too.
        """
        block = self.block_of[key[0]]
        holder = self._in_block(op, block)
        if holder is None:
            return block in self.owner_of  # a region that has ended
        later, pending = set(block.ops[block.ops.index(holder) + 1 :]), [key]
        while pending:
            for user in self.users[pending.pop()]:
                outer = self._in_block(user, block)
                if outer is None or outer in later or (outer is holder and user is not holder):
                    return False
                owner = self.owner_of.get(self.block_of[user])
                ends_branch = user.name == "scf.yield" and owner and owner.name == "scf.if"
                maker = owner if owner and ends_branch else user
                if user is not holder and _may_share(maker):
                    pending += [(maker, n) for n in range(len(maker.results))]
        return True

    @cached_property
    def accesses(self) -> "dict[Key, Accessed]":
        """By where a pointer comes from: an argument of the entry, or an integer."""
        found: dict[Key, Accessed] = {}
        for op in self._module.walk():
            if op.name in (*_READS, *_WRITES):
                for root in self._roots(self.inputs[op][0]):
                    elements, is_written = found.get(root, ((), False))
                    elements += (op.type.element,)
                    found[root] = Accessed(elements, is_written or op.name in _WRITES)
        return found

    @cached_property
    def address_sources(self) -> dict[Op, set[int]]:
        """For each pointer made from an integer, the arguments that it is computed from."""
        found = {}
        for cast in (op for op in self._module.walk() if op.name == "tt.int_to_ptr"):
            keys = _closure(self.inputs[cast][0], self._made_from)
            found[cast] = {number for maker, number in keys if maker is self.entry}
        return found

    @cached_property
    def cast_to_integers(self) -> "set[Key]":
        casts = [op for op in self._module.walk() if op.name == "tt.ptr_to_int"]
        return {root for op in casts for root in self._roots(self.inputs[op][0])}

    @cached_property
    def branches_on_atomics(self) -> bool:
        """Whether an atomic's result decides the way, as at a lock or for the last program in."""

        def computed_from(key: Key) -> list[Key]:
            is_load = isinstance(key[0], Op) and key[0].name in _READS
            return [] if is_load else self._made_from(key)

        branches = ("scf.if", "scf.condition", "cf.cond_br")
        return any(op.name in ATOMICS for op in self.inputs) and any(
            isinstance(maker, Op) and maker.name in ATOMICS
            for op in self.inputs
            if op.name in branches
            for maker, _ in _closure(self.inputs[op][0], computed_from)
        )

    @cached_property
    def has_addresses(self) -> bool:
        return any(op.name in ("tt.int_to_ptr", "tt.ptr_to_int") for op in self._module.walk())

    @property
    def entry(self) -> Block:
        return self._module.functions[self._module.entry][0]

    def _roots(self, pointer: "Key") -> "list[Key]":
        return [
            (maker, number)
            for maker, number in _closure(pointer, self._pointer_sources.__getitem__)
            if maker is self.entry or (isinstance(maker, Op) and maker.name == "tt.int_to_ptr")
        ]

    def _made_from(self, key: "Key") -> "list[Key]":
        maker = key[0]
        if isinstance(maker, Block) or maker.regions:
            return self._pointer_sources[key]
        if maker.name in _READS:
            return [root for root in self._roots(self.inputs[maker][0]) if root[0] is self.entry]
        return self.inputs[maker]

    @cached_property
    def _pointer_sources(self) -> "dict[Key, list[Key]]":
        sources: dict[Key, list[Key]] = defaultdict(list)
        for op, inputs in self.inputs.items():
            for target, keys in self._handed_on(op, inputs):
                for number, key in enumerate(keys):
                    sources[target, number].append(key)
            if op.name == "arith.select":
                sources[op, 0] += inputs[1:]
            elif op.name in (
                "tt.addptr",
                "tt.splat",
                "tt.bitcast",
                "tt.advance",
                "tt.make_tensor_ptr",
                *VIEWS,
            ):
                sources[op, 0] += inputs[:1]
        return sources

    def _handed_on(self, op: Op, inputs: "list[Key]") -> "Iterator[tuple[Op | Block, list[Key]]]":
        """Where control flow passes values on: to a block's arguments or an operation's results."""
        functions, owner = self._module.functions, self.owner_of.get(self.block_of[op])
        if op.name == "scf.for":
            yield from ((op.regions[0][0], [inputs[0], *inputs[3:]]), (op, inputs[3:]))
        elif op.name == "scf.while":
            yield op.regions[0][0], inputs
        elif op.name == "scf.condition" and owner is not None:
            yield from ((owner.regions[1][0], inputs[1:]), (owner, inputs[1:]))
        elif op.name == "scf.yield" and owner is not None:
            index = [(op, 0)] if owner.name == "scf.for" else []
            yield from ((owner.regions[0][0], [*index, *inputs]), (owner, inputs))
        elif op.name == "scope.return" and owner is not None:
            yield owner, inputs
        elif op.name == "tt.call":
            callee = functions[symbol_of(op)]
            yield callee[0], inputs
            ends = [block.ops[-1] for block in callee if block.ops[-1].name == "tt.return"]
            yield from ((op, self.inputs[end]) for end in ends)
        elif op.name.startswith("cf."):
            blocks = next(each for each in functions.values() if self.block_of[op] in each)
            yield from self.branches(op, blocks)

    def branches(self, op: Op, blocks: list[Block]) -> "list[tuple[Block, list[Key]]]":
        """Where a jump may go, with the arguments for each."""
        by_label, passed = {block.label: block for block in blocks}, iter(self.inputs[op])
        head, *targets = op.text.split("^")
        if "%" in head:
            next(passed)
        found = [by_label["^" + target.split("(")[0].strip(", ")] for target in targets]
        return [(block, [next(passed) for _ in block.arguments]) for block in found]

    def _in_block(self, op: Op, block: Block) -> Op | None:
        """The operation of that block which is, or holds, this one."""
        inner: Op | None = op
        while inner is not None and self.block_of[inner] is not block:
            inner = self.owner_of.get(self.block_of[inner])
        return inner


Key = tuple[Op | Block, int]
uses_of = lru_cache(maxsize=256)(Uses)


def _closure(key: Key, sources: Callable[[Key], list[Key]]) -> set[Key]:
    pending, reached = [key], set()
    while pending:
        if (key := pending.pop()) not in reached:
            reached.add(key)
            pending += sources(key)
    return reached


def _may_share(op: Op) -> bool:
    """Whether its results may still need its operands' tiles. Floats are worked out at once."""
    if op.name.startswith("scf.") or op.name in (*VIEWS, "arith.select", "tt.call", "scope.scope"):
        return True
    if op.regions or not op.results or op.name in ("tt.load", "tt.dot", "tensor.insert_slice"):
        return False
    return op.type.is_pointer or op.type.element[0] not in "fb" or "cmp" in op.name
