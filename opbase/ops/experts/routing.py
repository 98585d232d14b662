"""Moving tokens to their experts and back."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from math import gcd

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, block_elements, ceil_div, round_up
from opbase.ops.rows import works_row_by_row
from opbase.ops.templates.compose import inline
from opbase.ops.templates.optional import OptionalInputs
from opbase.ops.templates.ordering import compare
from opbase.ops.templates.transfers import load_float32
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import register_kernel

_SORT_TILE = 4096
_GOLDEN = 0.618
SIZES = {"small": (16, 256, 2, 8), "large": (4096, 2048, 4, 64), "ragged": (1013, 1001, 3, 13)}


def random_experts(rng: np.random.Generator, tokens: int, top_k: int, experts: int) -> Array:
    return np.argsort(rng.random((tokens, experts)))[:, :top_k].astype(np.int32)


def check_choices(name: str, choices: Layout, tokens: int) -> None:
    if choices.ndim != 2 or choices.shape[0] != tokens or choices.dtype not in (tk.i32, tk.i64):
        raise invalid_tensor(
            f"{name} needs a row of int32 or int64 for each of {tokens} tokens, not "
            f"{list(choices.shape)} {choices.dtype}"
        )


def _place(places: tk.View, token: tk.Int, choice: tk.Int, kept: int) -> tk.Int:
    """Timing without values takes `kept` of the copies to have a row, spread over the tokens."""
    copies, number = places.size, token * places.dims[1] + choice
    if kept < copies:
        stride = next(n for n in count(round(copies * _GOLDEN)) if gcd(n, copies) == 1)
        number = tk.select(number * stride % copies < kept, number * stride % copies, -1)
    place: tk.Int = tk.load(places[token, choice], assume=number)
    return place


def _assumed_rows(operator: str, rows: int | None) -> int | None:
    return None if rows is None else whole_number(rows, f"{operator}: assumed_rows")


@register_kernel("moe_dispatch")
class MoeDispatch(Operator):
    """Sorts a copy of each token for each of its experts by expert.

    Gives the sorted rows, where each expert's rows end, and where each token's copies went. A rank
    that holds `local_experts` from `first_expert` on drops the other copies: their place is -1, and
    rows past the last end are undefined. Timing takes `assumed_rows` to stay, by default its share.
    `row_scale`, one value for each token as from `dynamic_quant`, is sorted too, as a last output.
    """

    def init(
        self,
        *,
        num_experts: int,
        first_expert: int = 0,
        local_experts: int | None = None,
        assumed_rows: int | None = None,
    ) -> None:
        if not isinstance(num_experts, int) or num_experts < 1:
            raise OpbaseError(f"num_experts is a positive whole number, not {num_experts!r}")
        self.num_experts = num_experts
        self.first = whole_number(first_expert, f"{self.name}: first_expert")
        local = num_experts - self.first if local_experts is None else local_experts
        if not isinstance(local, int) or not 0 < local <= num_experts - self.first:
            raise OpbaseError(
                f"{self.name}: {local!r} experts from {self.first} on are not among {num_experts}"
            )
        self.local, self.assumed_rows = local, _assumed_rows(self.name, assumed_rows)

    def infer(
        self, x: Layout, experts: Layout, row_scale: Layout | None = None
    ) -> Sequence[Layout]:
        if x.ndim != 2:
            raise invalid_tensor(f"{self.name} needs tokens × features, not {list(x.shape)}")
        check_choices(self.name, experts, x.shape[0])
        rows = Layout.dense((experts.size, x.shape[1]), x.dtype)
        results = [rows, Layout.dense((self.local,), tk.i32), Layout.dense(experts.shape, tk.i32)]
        if row_scale is None:
            return results
        if row_scale.shape != x.shape[:1]:
            raise invalid_tensor(
                f"{self.name} needs a row_scale of [{x.shape[0]}], not {list(row_scale.shape)}"
            )
        return [*results, Layout.dense((experts.size,), row_scale.dtype)]

    def compute(self, *operands: tk.View, tile: int = 16384) -> None:
        inputs = len(operands) // 2
        (x, experts, *scale), (rows, ends, places, *scales) = operands[:inputs], operands[inputs:]
        inline("fill", [], [places], shape=places.dims, dtype=tk.i32, value=-1)
        self._counting_sort(experts.reshape(-1), ends, places.reshape(-1))
        kept = self.assumed_rows
        if kept is None:
            kept = ceil_div(places.size * self.local, self.num_experts)
        pieces = x.tiles(1, tile)
        for token, piece in tk.grid(*pieces.counts):
            row = tk.copy(pieces[token, piece][0], tk.UB(2))
            scale = [tk.copy(each.tiles(1)[token], tk.UB(2)) for each in scale]
            for choice in tk.loop(places.dims[1]):
                place = _place(places, token, choice, kept)
                # With all experts, one that does not exist leaves a -1 for the index check.
                if self.local < self.num_experts:
                    expert = tk.load(experts[token, choice], assume=0, most=2**62)
                    exists = (expert >= 0) & (expert < self.num_experts)
                    tk.require(exists, f"expert {{}} is not among {self.num_experts}", expert)
                with tk.when(self.local == self.num_experts or place >= 0):
                    tk.copy(row, rows[place].tiles(tile)[piece])
                    for own, target in zip(scale, scales, strict=True):
                        with tk.when(piece == 0):
                            tk.copy(own, target[place, None])

    def _counting_sort(self, experts: tk.View, ends: tk.View, places: tk.View) -> None:
        """A grid point is one expert: it counts the copies before its own, then numbers its own."""
        chunks = experts.tiles(_SORT_TILE)

        def load(chunk: tk.Int) -> tk.View:
            return tk.cast(tk.copy(chunks[chunk], tk.UB(2)), tk.i32)

        for local in tk.grid(ends.size):
            end, expert = tk.full(tk.UB(), (1,), 0, tk.i32), self.first + local
            for c in tk.loop(chunks.count):
                chosen = load(c)
                before = compare(tk.less, chosen, expert)
                if self.first:
                    before = before & compare(tk.greater_equal, chosen, self.first)
                tk.add(end, tk.reduce_sum(tk.cast(before, tk.i32)), out=end)
            for c in tk.loop(chunks.count):
                own = tk.cast(tk.equal(load(c), expert), tk.i32)
                # Counted from 1 and added to the -1 that `places` starts with; 0 for others.
                numbers = tk.mul(tk.cumsum(own) + end, own, out=tk.UB(2))
                tk.copy(numbers, places.tiles(_SORT_TILE)[c], atomic=True)
                tk.add(end, tk.reduce_sum(own), out=end)
            tk.copy(end, ends.tiles(1)[local])
        tk.barrier()

    def reference(self, x: Array, experts: Array, *scale: Array) -> Sequence[Array]:
        is_kept = (experts >= self.first) & (experts < self.first + self.local)
        keys = np.where(is_kept, experts - self.first, self.local)
        order = np.argsort(keys, axis=None, kind="stable")
        ends = np.searchsorted(np.sort(keys, axis=None), np.arange(self.local), "right")
        places = np.where(is_kept, np.argsort(order).reshape(experts.shape), -1)
        tokens = order // max(experts.shape[1], 1)
        return x[tokens], ends, places, *[each[tokens] for each in scale]

    def rows_in_use(self, output: int, *inputs: Array) -> int | None:
        return None if output in (1, 2) else int(self.reference(*inputs)[1][-1])

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for case in ((1, 1, 1, 1), (0, 8, 2, 4), (2111, 5, 2, 7), (3, 20011, 2, 61)):
            yield _dispatch_example(rng, *case)
        some = _dispatch_example(rng, 131, 37, 3, 12, first_expert=4, local_experts=5)
        yield some._replace(inputs=[*some.inputs, rng.random(131, np.float32)])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {size: _dispatch_example(rng, *case) for size, case in SIZES.items()}


def _dispatch_example(
    rng: np.random.Generator, tokens: int, width: int, top_k: int, experts: int, **attrs: int
) -> Example:
    chosen = random_experts(rng, tokens, top_k, experts)
    return Example([(tokens, width), chosen], {"num_experts": experts, **attrs})


@register_kernel("moe_combine")
class MoeCombine(OptionalInputs):
    """Each token's weighted sum of its rows, from `moe_dispatch`'s places. A place of -1 is none.

    `residual` and `shared` are added to the sum. `bias` has a row for each expert, which is added
    to that expert's rows before the weights, and needs `experts`. Timing without values takes
    `assumed_rows` of the places to have a row, by default all.
    """

    fetches_tiling = True

    def init(self, *, assumed_rows: int | None = None, omit: Sequence[str] = ()) -> None:
        self.assumed_rows = _assumed_rows(self.name, assumed_rows)

    def infer(
        self,
        rows: Layout,
        weights: Layout,
        places: Layout,
        residual: Layout | None = None,
        shared: Layout | None = None,
        bias: Layout | None = None,
        experts: Layout | None = None,
    ) -> Layout:
        fits = rows.ndim == weights.ndim == 2 and weights.shape == places.shape
        if not fits or not rows.dtype.is_float:
            raise invalid_tensor(
                f"{self.name} needs a matrix of floats, and a weight for each place, not "
                f"{list(rows.shape)}, {list(weights.shape)} and {list(places.shape)}"
            )
        check_choices(self.name, places, weights.shape[0])
        out = Layout.dense((places.shape[0], rows.shape[1]), rows.dtype)
        for term in filter(None, (residual, shared)):
            self.check_same_dtype(rows, term)
            if term.shape != out.shape:
                raise invalid_tensor(
                    f"{self.name} adds tensors of {list(out.shape)}, not {list(term.shape)}"
                )
        if bias is not None:
            self.check_same_dtype(rows, bias)
            if bias.shape[1:] != out.shape[1:] or experts is None or experts.shape != places.shape:
                raise invalid_tensor(
                    f"{self.name} needs a bias of experts × {out.shape[1]}, and with it experts "
                    f"of {list(places.shape)}"
                )
            check_choices(self.name, experts, out.shape[0])
        return out

    def compute(self, *operands: tk.View, tile: int = 8192) -> None:
        rows, weights, places, *added, bias, experts = self.spelled(operands[:-1])
        out, top_k = operands[-1], places.dims[1]
        tokens, width = out.dims[0], min(out.dims[1], tile)
        share = ceil_div(tokens, tk.chip().vector_cores)
        height = max(min(tile // round_up(max(width, top_k * 8), 32), share), 1)
        kept = min(rows.dims[0], places.size if self.assumed_rows is None else self.assumed_rows)
        # Measured, a row that ends inside a block is not loaded while the one before is added.
        buffers = 1 if width % block_elements(rows.dtype) and works_row_by_row(tk.chip()) else 2
        for i, j in tk.grid(*out.tiles(height, width).counts):
            target = out.tiles(height, width)[i, j]
            total = tk.full(tk.UB(), target.shape, 0.0, tk.f32)
            for term in filter(None, added):
                total += load_float32(term.tiles(height, width)[i, j])
            # Each weight gets a block of its own, so that a row can be multiplied by it.
            factors = load_float32(weights.tiles(height, max(top_k, 1))[i, 0])
            factors = tk.cast(factors[..., None], tk.f32, out=_blocks(factors))
            for n in tk.loop(target.shape[0] * top_k):
                t, choice = n // top_k, n % top_k
                place = _place(places, i * height + t, choice, kept)
                with tk.when(place != -1):
                    row = load_float32(rows[place].tiles(width)[j], buffers)
                    if bias is not None:
                        guess = n % max(bias.dims[0], 1)
                        expert = tk.load(experts[i * height + t, choice], assume=guess)
                        row = row + load_float32(bias[expert].tiles(width)[j], buffers)
                    tk.add(total[t], row * factors[t, choice, :1], out=total[t])
            tk.copy(tk.buffered(tk.cast(total, out.dtype), 2), target)

    def reference(self, rows: Array, weights: Array, places: Array, *optional: Array) -> Array:
        *added, bias, experts = optional
        tokens, choices = np.nonzero(places != -1)
        terms = rows[places[tokens, choices]]
        terms = terms if bias is None else terms + bias[experts[tokens, choices]]
        total = np.zeros((len(places), rows.shape[1]), rows.dtype)
        np.add.at(total, tokens, terms * weights[tokens, choices, None])
        return sum((term for term in added if term is not None), total)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for case in ((1, 1, 1), (0, 8, 2), (211, 5, 3), (3, 20011, 2)):
            yield _combine_example(rng, *case)
        _, weights, places = _combine_example(rng, 131, 37, 3).inputs
        some = np.where(np.less(places, 200), places, -1)
        optional = (131, 37), (7, 37), random_experts(rng, 131, 3, 7)
        yield Example([(200, 37), weights, some, *optional], {"omit": ("shared",)})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {size: _combine_example(rng, *case[:3]) for size, case in SIZES.items()}


def _blocks(values: tk.View) -> tk.View:
    return tk.alloc(tk.UB(), (*values.shape, 8), tk.f32)


def _combine_example(rng: np.random.Generator, tokens: int, width: int, top_k: int) -> Example:
    places = rng.permutation(tokens * top_k).astype(np.int32).reshape(tokens, top_k)
    return Example([(tokens * top_k, width), rng.random((tokens, top_k), np.float32), places])
