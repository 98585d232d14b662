"""A decoder-only language model as a list of parts, whichever family it is from."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from opbase.frontends.huggingface.parts.attention import Attention
from opbase.frontends.huggingface.parts.delta import GatedDelta
from opbase.frontends.huggingface.parts.experts import Experts, ExpertsBesideMlp
from opbase.frontends.huggingface.parts.latent import LatentAttention
from opbase.frontends.huggingface.parts.mlp import Mlp
from opbase.frontends.huggingface.parts.weights import Scheme, Section, Weight, Weights, gains

Mixer = Attention | LatentAttention | GatedDelta
FeedForward = Mlp | Experts | ExpertsBesideMlp
Schemes = tuple[tuple[str, Scheme], ...]  # of the weights that are quantised


@dataclass(frozen=True)
class Block:
    """`x += mixer(norm(x))`, and then `x += feed_forward(norm(x))`."""

    mixer: Mixer
    feed_forward: FeedForward
    output_norms: bool = False  # each result is also normalised, before it is added
    scaled: bool = False  # the sum is multiplied by a learned number
    schemes: Schemes = ()

    @property
    def experts(self) -> Experts | None:
        part = self.feed_forward
        return (
            None if isinstance(part, Mlp) else part if isinstance(part, Experts) else part.experts
        )


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    hidden: int
    blocks: tuple[Block, ...]
    positions: int  # the longest sequence that it was made for
    eps: float
    tied: bool = False  # the output layer is the embedding table
    gpt2_style: bool = False  # learned positions and layer norms, as in GPT-2
    embedding_scale: float | None = None
    logit_cap: float | None = None
    draft_block: Block | None = None  # the layer for multi-token prediction, if it has one
    is_draft: bool = False  # it also takes the hidden state of the model that it drafts for
    outer_schemes: Schemes = ()
    cache_bits: int | None = None  # of a quantised KV cache
    saved_dtype: str | None = None
    quantizer: str | None = None  # the checkpoint's format
    unknown_quantization: str | None = None  # why it cannot run as it was saved
    notes: tuple[str, ...] = ()

    def draft(self) -> "Architecture":
        """The small model that predicts one more token. It shares the embeddings and the head."""
        assert self.draft_block is not None
        return replace(self, blocks=(self.draft_block,), draft_block=None, is_draft=True)

    @property
    def expert_count(self) -> int:
        return next((block.experts.count for block in self.blocks if block.experts), 0)

    @property
    def mixers(self) -> list[Mixer]:
        return [*dict.fromkeys(block.mixer for block in self.blocks)]

    @property
    def rank_counts(self) -> list[int]:
        """Those that tensor parallelism can split it over."""
        mixers = self.mixers
        sizes = range(1, mixers[0].heads + 1)
        return [ranks for ranks in sizes if all(each.splits_over(ranks) for each in mixers)]

    def input_weights(self) -> Weights:
        weights = {"embedding": self._table}
        if self.gpt2_style:
            weights["positions"] = Weight((self.positions, self.hidden))
        if self.is_draft:
            weights |= gains(self.hidden, "embedding_norm", "hidden_norm")
            weights["merge"] = Weight((self.hidden, 2 * self.hidden))
        return weights

    def output_weights(self) -> Weights:
        head = {"embedding": self._table}
        if not self.tied:
            head = {"lm_head": self._table._replace(modules=("lm_head",))}
        return self._norms("final_norm") | head

    def layer_weights(self, block: Block) -> Weights:
        names = ["attention_norm", "mlp_norm"]
        if block.output_norms:
            names += ["attention_out_norm", "mlp_out_norm"]
        weights = self._norms(*names)
        if block.scaled:
            weights["layer_scale"] = Weight((1,), is_parameter=False)
        return weights | block.mixer.weights(self.hidden) | block.feed_forward.weights(self.hidden)

    def all_weights(self) -> Iterator[tuple[str, Weight]]:
        """Each under its name in a checkpoint of ours, such as `embedding` or `3.qkv`."""
        yield from (self.input_weights() | self.output_weights()).items()
        for layer, block in enumerate(self.blocks):
            yield from ((f"{layer}.{n}", each) for n, each in self.layer_weights(block).items())

    @property
    def parameters(self) -> int:
        """Of the language model, with tied embeddings counted once, and without the draft."""

        def count(weights: Weights) -> int:
            return sum(prod(each.shape) for each in weights.values() if each.is_parameter)

        layers = sum(n * count(self.layer_weights(b)) for b, n in Counter(self.blocks).items())
        return layers + count(self.input_weights() | self.output_weights())

    @property
    def _table(self) -> Weight:
        return Weight((self.vocabulary, self.hidden), 0, (Section(self.vocabulary),))

    def _norms(self, *names: str) -> Weights:
        biases = [f"{name}_bias" for name in names if self.gpt2_style]
        return gains(self.hidden, *names, *biases)
