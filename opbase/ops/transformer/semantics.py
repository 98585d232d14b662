"""What every attention operator means: its shapes, its attributes and its reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, ceil_div
from opbase.ops.templates.boxes import without_repeats
from opbase.runtime.operators.operator import Operator

# Below this, float32 keeps too little of a score that a mask was added to.
_DROWNED = -1000
_BITS = tuple(1 << bit for bit in range(8))


class AttentionOperator(Operator):
    """Queries are B,S,N,D. Keys and values may have fewer heads, and another length."""

    zero_hidden_rows = False  # whether a row that sees no key gives zeros, and not NaN
    dropout = 0.0

    def init(
        self,
        *,
        causal: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: bool = False,
    ) -> None:
        if window is not None and not (causal and isinstance(window, int) and window > 0):
            raise OpbaseError(
                f"window is a positive number of keys, and needs causal; got {window!r}"
            )
        if not isinstance(scale, int | float | None):
            raise OpbaseError(f"{self.name}: scale must be a number, not {scale!r}")
        if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < np.inf):
            raise OpbaseError(f"{self.name}: softcap must be a positive number, not {softcap!r}")
        self.causal, self.scale, self.window = bool(causal), scale, window
        self.softcap, self.sinks = softcap, sinks

    def set_dropout(self, dropout: float) -> None:
        if not (isinstance(dropout, int | float) and 0 <= dropout < 1):
            raise OpbaseError(f"{self.name}: dropout is at least 0 and below 1, not {dropout!r}")
        self.dropout = dropout

    def scale_for(self, depth: int) -> float:
        return max(depth, 1) ** -0.5 if self.scale is None else float(self.scale)

    def scale_in_place(self, scores: tk.View, depth: int) -> None:
        tk.mul(scores, self.scale_for(depth) / (self.softcap or 1), out=scores)
        if self.softcap:
            tk.mul(tk.tanh(scores, out=scores), self.softcap, out=scores)

    def divisor(self, row_sum: tk.View) -> tk.View:
        """A row that sees any key sums to at least 1."""
        return tk.maximum(row_sum, 1.0) if self.zero_hidden_rows else row_sum

    def mask_and_sinks(self, optional: Sequence[Any]) -> tuple[Any, Any]:
        """The inputs after q, k and v, or None for each that is absent."""
        given = [each for each in optional if each is not None]
        if len(given) - self.sinks not in (0, 1):
            raise invalid_tensor(f"{self.name} takes sink logits, last, together with sinks=true")
        sinks = given.pop() if self.sinks else None
        return given[0] if given else None, sinks

    def without_keep(self, optional: Sequence[Any]) -> tuple[list[Any], Any]:
        """With dropout, the last input says which weights to keep."""
        given = [each for each in optional if each is not None]
        if self.dropout and not (given and given[-1].dtype in (tk.u8, np.dtype(np.uint8))):
            raise invalid_tensor(f"{self.name} with dropout takes, last, the uint8 mask of bits")
        return (given[:-1], given[-1]) if self.dropout else (given, None)

    def drop_in_place(self, keep: tk.View, head: tk.Int, *tiles: tk.View) -> None:
        """`keep` is a part of `head`'s matrix in global memory. Heads count over the batch."""
        kept = (tk.cast(tk.copy(keep, tk.UB()), tk.i32) & tk.lookup(_BITS, head % 8)) != 0
        for tile in tiles:
            tk.where(kept, tk.mul(tile, 1 / (1 - self.dropout), out=tile), 0.0, out=tile)

    def dropped(self, weights: Array, keep: Array | None) -> Array:
        if keep is None:
            return weights
        bits = np.unpackbits(keep, axis=0, count=len(weights) * weights.shape[1], bitorder="little")
        return np.where(bits.reshape(weights.shape), weights / (1 - self.dropout), 0)

    def check_optional(self, q: Layout, k: Layout, *optional: Layout | None) -> None:
        others, keep = self.without_keep(optional)
        mask, sinks = self.mask_and_sinks(others)
        self.check_mask(mask, q, k)
        shape = (ceil_div(q.shape[0] * q.shape[2], 8), q.shape[1], k.shape[1])
        if keep is not None and keep.shape != shape:
            raise invalid_tensor(f"{self.name}: dropout's mask must be {list(shape)}")
        if sinks is not None and (sinks.shape != q.shape[2:3] or not sinks.dtype.is_float):
            raise invalid_tensor(
                f"{self.name} needs {q.shape[2]} float sink logits, one for each head, not "
                f"{list(sinks.shape)} {sinks.dtype}"
            )

    def attended(self, q: Layout, k: Layout, v: Layout, paged: bool = False) -> Layout:
        """Checks the operands, and gives the result's layout."""
        self.check_same_dtype(q, k, v)
        shapes = f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
        if not q.dtype.is_float:
            raise invalid_tensor(f"{self.name} needs floats, not {q.dtype}; add a cast")
        if not q.ndim == k.ndim == v.ndim == 4:
            raise invalid_tensor(f"{self.name} needs the four axes B,S,N,D, not {shapes}")
        agree = k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3] > 0
        if not agree or (q.shape[0] != k.shape[0] and not paged):
            raise invalid_tensor(f"{self.name}: {shapes} do not match as B,S,N,D")
        if not k.shape[2] or q.shape[2] % k.shape[2]:
            raise invalid_tensor(f"{self.name}: the heads of k must divide those of q, in {shapes}")
        return Layout.dense((*q.shape[:3], v.shape[3]), q.dtype)

    def check_mask(self, mask: Layout | None, q: Layout, k: Layout) -> None:
        if mask is None:
            return
        full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        pairs = zip(reversed(mask.shape), reversed(full), strict=False)
        if mask.ndim > 4 or any(size not in (1, whole) for size, whole in pairs):
            raise invalid_tensor(f"a mask of {list(mask.shape)} does not broadcast to {list(full)}")
        if not mask.dtype.is_float and mask.dtype is not tk.boolean:
            raise invalid_tensor(
                f"a mask is bool (true attends) or float (added), not {mask.dtype}"
            )

    def unspecified(self, expected: Array, *inputs: Array) -> Array:
        """What hidden values that are not finite may spoil, and rows that a mask drowns."""
        q, k, v, *others = inputs
        spoilt: Array = ~np.isfinite(expected) & ~np.isfinite(v).all()
        if len(others) - self.sinks != 1 or others[0].dtype == bool:
            return spoilt
        row_max = self.scores(q, k, others[0]).max(-1, keepdims=True, initial=-np.inf)
        return np.asarray(spoilt | (row_max.transpose(0, 2, 1, 3) < _DROWNED))

    def scores(
        self, q: Array, k: Array, mask: Array | None = None, lengths: Sequence[int] | None = None
    ) -> Array:
        """B,N,Sq,Skv, with -inf where a query may not look."""
        keys = np.repeat(k, q.shape[2] // k.shape[2], axis=2)
        scores: Array = q.transpose(0, 2, 1, 3) @ keys.transpose(0, 2, 3, 1)
        scores *= self.scale_for(q.shape[3])
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if mask is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        if self.causal or lengths is not None:
            last = np.reshape(k.shape[1] if lengths is None else lengths, (-1, 1, 1, 1)) - 1
            if self.causal:
                last = last - np.arange(q.shape[1])[::-1, None]
            age = last - np.arange(k.shape[1])
            scores = np.where((age >= 0) & (age < (self.window or np.inf)), scores, -np.inf)
        return scores

    def weighted(
        self, scores: Array, v: Array, sinks: Array | None = None, keep: Array | None = None
    ) -> tuple[Array, Array]:
        """The attended values as B,S,N,D, and the logarithm of each row's sum of exponentials."""
        sink = -np.inf if sinks is None else sinks[:, None, None]
        row_max = np.maximum(scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min), sink)
        weights = np.exp(scores - row_max)
        row_sum = weights.sum(-1, keepdims=True) + np.exp(sink - row_max)
        row_sum = np.maximum(row_sum, 1) if self.zero_hidden_rows else row_sum
        values = np.repeat(v, scores.shape[1] // v.shape[2], axis=2).transpose(0, 2, 1, 3)
        lse = (row_max + np.log(row_sum))[..., 0]
        return (self.dropped(weights, keep) @ values / row_sum).transpose(0, 2, 1, 3), lse


def apply_mask(scores: tk.View, mask: tk.View) -> None:
    """Masks a tile of scores in place by a view of a mask in global memory."""
    tile = tk.copy(without_repeats(mask), tk.UB())
    if mask.dtype is tk.boolean:
        tk.where(tile, scores, -np.inf, out=scores)
    else:
        tk.add(scores, tk.cast(tile, tk.f32), out=scores)


def hide_causally(
    scores: tk.View,
    lead: tk.Int,
    first_row: tk.Int = 0,
    rows_a_token: int = 1,
    window: int | None = None,
) -> None:
    """Masks in place the keys after each row's own, and those before its window.

    Token 0's own key is column `lead`.
    """
    rows, keys = scores.shape
    # Capped, so that all blocks before the diagonal look alike and are timed once.
    cuts = keys > tk.minimum(lead, keys) + first_row // rows_a_token + 1
    if window is not None:
        cuts = cuts | (lead + (first_row + rows - 1) // rows_a_token >= window)
    with tk.when(cuts):
        token = tk.arange(rows, tk.f32, first_row)
        if rows_a_token > 1:
            token = tk.floor((token + 0.5) * (1 / rows_a_token))
        key = tk.arange(keys, tk.f32, -lead)
        seen = key <= token[:, None]
        if window is not None:
            seen = seen & (key + window > token[:, None])
        tk.where(seen, scores, -np.inf, out=scores)
