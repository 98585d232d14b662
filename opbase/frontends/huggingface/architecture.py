"""The shape of a decoder-only transformer, whichever family it is from."""

from dataclasses import dataclass
from typing import NamedTuple


class Block(NamedTuple):
    """What may differ from one layer to the next."""

    window: int | None  # how many of the latest tokens attention sees, if not all
    width: int  # of the feed-forward network, or of one expert
    experts: int = 0


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    blocks: tuple[Block, ...]
    positions: int | None  # the longest sequence that it was made for
    eps: float
    tied: bool  # the output layer is the embedding table
    # GPT-2's recipe is learned positions, layer norm and GELU. Later ones use RoPE, RMS norm and
    # SwiGLU.
    classic: bool
    rope_theta: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    top_k: int  # experts for each token
    normalize_top_k: bool
    saved_dtype: str | None
    quantization: str | None  # "w8a8", or the name of another method

    def splits_over(self, ranks: int) -> bool:
        """Each rank needs whole heads. With fewer KV heads than ranks, ranks hold copies."""
        return self.heads % ranks == 0 and not (self.kv_heads % ranks and ranks % self.kv_heads)

    @property
    def rank_counts(self) -> list[int]:
        return [ranks for ranks in range(1, self.heads + 1) if self.splits_over(ranks)]
