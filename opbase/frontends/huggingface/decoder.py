"""One rank's share of a model: its weights, its caches, and a forward pass through them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError
from opbase.frontends.huggingface.architecture import Schemes
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.huggingface.parts.cache import CacheCapacity
from opbase.frontends.huggingface.parts.forward import Group, Part, Pass
from opbase.frontends.huggingface.parts.parallel import Place
from opbase.frontends.huggingface.parts.weights import Tensors, Weights, quantized, stored
from opbase.runtime.calls.copies import from_numpy, initialize
from opbase.runtime.calls.memory import create_tensor
from opbase.runtime.device import current_device
from opbase.runtime.memory.tensor import Tensor

# By the names of `Architecture.all_weights`. An int8 cache also needs a scale, as `3.keys_scale`.
Checkpoint = Mapping[str, Array]


class Tokens(NamedTuple):
    """A step's token ids, as one rank needs them."""

    rows: Tensor  # of this rank's part of the embedding table
    owned: Array  # whether each token is in that part


class Hidden(NamedTuple):
    """The residual stream is `x + update`. The next norm does the addition."""

    x: Tensor
    update: Tensor | None = None


class Decoder:
    """It is on the current device from before time zero. Values need a `checkpoint`.

    It holds the layers of its pipeline stage; or, given `layers`, those and both ends.
    """

    def __init__(
        self,
        plan: Deployment,
        capacity: CacheCapacity,
        checkpoint: Checkpoint | None = None,
        layers: Iterable[int] | None = None,
    ) -> None:
        device, model, parallel = current_device(), plan.model, plan.parallel
        if device.values and checkpoint is None:
            raise OpbaseError("a config.json has no weights, so it can only be timed")
        self._plan, self._model, self._checkpoint = plan, model, checkpoint
        self._place = Place(parallel, device.rank)
        self._is_first = layers is not None or self._place.stage == 0
        self._is_last = layers is not None or self._place.stage == parallel.pp - 1
        if layers is None:
            layers = parallel.stages(len(model.blocks))[self._place.stage]
        outer = model.input_weights() if self._is_first else {}
        outer |= model.output_weights() if self._is_last else {}
        with device.setting_up():
            self._outer = self._load(outer, model.outer_schemes, "")
            self.layers = {number: self._load_layer(number, capacity) for number in layers}

    def _load_layer(self, number: int, capacity: CacheCapacity) -> Tensors:
        block, plan = self._model.blocks[number], self._plan
        tensors = self._load(self._model.layer_weights(block), block.schemes, f"{number}.")
        for name, cache in block.mixer.caches(plan.parallel.tp).items():
            layout = cache.layout(capacity, plan.cache_dtype(cache))
            tensors[name] = create_tensor(layout.shape, layout.dtype)
            if layout.dtype is DType.INT8:
                tensors[f"{name}_scale"] = create_tensor(layout.shape[3:], plan.dtype)
            if self._checkpoint is not None:
                initialize(tensors[name], np.zeros(layout.shape))
                if (scale := tensors.get(f"{name}_scale")) is not None:
                    step = self._checkpoint[f"{number}.{name}_scale"]
                    initialize(scale, np.full(scale.shape, step))
        return tensors

    def _load(self, weights: Weights, schemes: Schemes, prefix: str) -> Tensors:
        tensors, plan = Tensors(), self._plan
        tensors.schemes = dict(schemes)
        for name, weight in weights.items():
            scheme = tensors.schemes.get(name)
            for key, layout in stored(name, weight, scheme, plan.parallel, plan.dtype).items():
                tensors[key] = create_tensor(layout.shape, layout.dtype)
            if self._checkpoint is not None:
                part = weight.part(self._checkpoint[prefix + name], self._place)
                if scheme is not None:
                    part, scale = quantized(part, scheme, tensors[f"{name}_scale"].shape)
                    initialize(tensors[f"{name}_scale"], scale)
                initialize(tensors[name], part)
        return tensors

    def start(self, groups: Iterable[Group], only: Part | None = None) -> Pass:
        plan = self._plan
        return Pass(tuple(groups), self._place, plan.dtype, self._model.eps, plan.fused, only)

    def upload(self, ids: Array) -> Tokens | None:
        """`ids` has the tokens of a pass's rows. Only the first stage needs them."""
        if not self._is_first:
            return None
        count = self._outer["embedding"].shape[0]
        return Tokens(
            from_numpy((ids % count).astype(np.int32)), ids // count == self._place.tensor
        )

    def forward(self, run: Pass, tokens: Tokens | None) -> Tensor | None:
        """On the last stage, the logits of each sequence's next token."""
        rank, width = self._place.rank, self._plan.parallel.stage_ranks
        if tokens is None:
            x = run.empty((run.tokens, self._model.hidden))
            hidden = Hidden(run.collective("send", x, source=rank - width, target=rank, out=x))
        else:
            hidden = self.embed(run, tokens)
        for number in self.layers:
            hidden = self.layer(run, number, hidden)
        if not self._is_last:
            x = _summed(run, hidden)
            run.collective("send", x, source=rank, target=rank + width, out=x)
            return None
        return self.logits(run, self.final_norm(run, hidden), sum(g.count for g in run.groups))

    def embed(self, run: Pass, tokens: Tokens) -> Hidden:
        model, outer = self._model, self._outer
        x = run.op("embedding", outer["embedding"], tokens.rows)
        if run.tp > 1:
            owned = run.table("owned", (run.tokens, 1), run.dtype, lambda: tokens.owned)
            x = run.summed(run.op("mul", x, owned))
        if model.embedding_scale:
            x = run.op("mul", x, scalar=model.embedding_scale)
        if model.is_draft:
            earlier = run.norm(run.empty(x.shape), outer["hidden_norm"])
            both = run.op("concat", run.norm(x, outer["embedding_norm"]), earlier, axis=1)
            x = run.project(both, outer, "merge")
        if not model.gpt2_style:
            return Hidden(x)
        positions = run.table("positions", (run.tokens,), DType.INT32, run.positions)
        return Hidden(x, run.op("embedding", outer["positions"], positions))

    def layer(self, run: Pass, number: int, hidden: Hidden) -> Hidden:
        block, weights = self._model.blocks[number], self.layers[number]
        normed, x = self._add_and_norm(run, hidden, weights, "attention_norm")
        update = block.mixer.forward(run, normed, weights)
        if block.output_norms:
            update = run.norm(update, weights["attention_out_norm"])
        normed, x = self._add_and_norm(run, Hidden(x, update), weights, "mlp_norm")
        update = block.feed_forward.forward(run, normed, weights, x)
        if block.output_norms:
            update = run.norm(update, weights["mlp_out_norm"])
        if block.scaled:
            return Hidden(run.op("mul", run.op("add", x, update), weights["layer_scale"]))
        return Hidden(x, update)

    def final_norm(self, run: Pass, hidden: Hidden) -> Tensor:
        return self._add_and_norm(run, hidden, self._outer, "final_norm")[0]

    def logits(self, run: Pass, x: Tensor, sampled: int) -> Tensor:
        """Of each sequence's last row. Timing may ask for more, to verify drafted tokens."""
        run.part, model = "head", self._model

        def last_rows() -> Array:
            return np.asarray(np.cumsum([g.tokens for g in run.groups for _ in g.starts]) - 1)

        x = run.op("embedding", x, run.table("sampled", (sampled,), DType.INT32, last_rows))
        logits = run.project(x, self._outer, "embedding" if model.tied else "lm_head")
        if run.tp > 1:
            logits = run.collective("all_gather", logits, axis=1, group=self._place.tensor_group)
        if cap := model.logit_cap:
            logits = run.op(
                "mul", run.op("tanh", run.op("mul", logits, scalar=1 / cap)), scalar=cap
            )
        return logits[:, : model.vocabulary]

    def _add_and_norm(
        self, run: Pass, hidden: Hidden, weights: Tensors, name: str
    ) -> tuple[Tensor, Tensor]:
        """The normalised sum, and the sum."""
        if self._model.gpt2_style:
            x, bias = _summed(run, hidden), weights[f"{name}_bias"]
            return run.op("layer_norm", x, weights[name], bias, eps=run.eps), x
        if hidden.update is not None and run.fused:
            normed, x = run.many(
                "add_rms_norm", hidden.update, hidden.x, weights[name], eps=run.eps
            )
            return normed, x
        x = _summed(run, hidden)
        return run.norm(x, weights[name]), x


def _summed(run: Pass, hidden: Hidden) -> Tensor:
    return hidden.x if hidden.update is None else run.op("add", hidden.x, hidden.update)
