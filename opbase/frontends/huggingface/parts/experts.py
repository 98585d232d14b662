"""A mixture of experts, on the ranks that hold them."""

from dataclasses import dataclass
from math import ceil, log, sqrt
from typing import Any, Literal, NamedTuple

from opbase.core.dtypes import DType
from opbase.frontends.huggingface.parts.forward import Pass, Quantized, wants_int8
from opbase.frontends.huggingface.parts.mlp import SWIGLU, Activation, Mlp
from opbase.frontends.huggingface.parts.parallel import Parallel
from opbase.frontends.huggingface.parts.weights import Section, Tensors, Weight, Weights, gains
from opbase.runtime.device import current_device
from opbase.runtime.memory.tensor import Tensor


class Routing(NamedTuple):
    """The attributes of `moe_route`."""

    top_k: int
    normalize: bool = True
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    top_groups: int | None = None
    group_score: Literal["max", "top2"] = "max"
    scale: float = 1.0


class ExpertLoad(NamedTuple):
    """What timing takes the routing to be: uniform, on the rank that it keeps longest."""

    sent: int  # copies of this rank's tokens that it sends or keeps
    ends: tuple[int, ...]  # of the rows of each of its experts


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    routing: Routing
    activation: Activation = SWIGLU
    bias: bool = False  # of the router and the experts
    choice_bias: bool = False  # added to the scores, only to choose
    weighs_input: bool = False  # the one expert's weight scales its input, and not its output
    shared: Mlp | None = None  # an expert that every token takes
    shared_gate: bool = False

    def weights(self, hidden: int) -> Weights:
        count, width = self.count, Section(self.width)
        gate, up, down = (f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down"))
        experts = {
            "experts_up": Weight((count, hidden, 2 * self.width), 2, (width, width), (gate, up)),
            "experts_down": Weight((count, self.width, hidden), 1, (width,), (down,)),
        }
        weights = {"router": Weight((count, hidden))}
        if self.bias:
            weights["router_bias"] = Weight((count,))
            experts["experts_up_bias"] = Weight((count, 2 * self.width), 1, (width, width))
            experts["experts_down_bias"] = Weight((count, hidden), is_summed=True)
        if self.choice_bias:
            weights["choice_bias"] = Weight((count,), is_parameter=False)
        if self.shared_gate:
            weights["shared_gate"] = Weight((1, hidden))
        weights |= {name: each._replace(of_experts=True) for name, each in experts.items()}
        return weights | (self.shared.weights(hidden) if self.shared else {})

    def forward(self, run: Pass, x: Tensor, weights: Tensors, residual: Tensor) -> Tensor:
        shared = self.shared.partial(run, x, weights) if self.shared else None
        if shared is not None and self.shared_gate:
            shared = run.op(
                "mul", shared, run.op("sigmoid", run.project(x, weights, "shared_gate"))
            )
        shares, chosen = self.route(run, x, weights)
        return run.summed(self.partial(run, x, weights, shares, chosen, shared))

    def route(self, run: Pass, x: Tensor, weights: Tensors) -> list[Tensor]:
        """Each token's weights and experts."""
        logits = run.project(x, weights, "router")
        return [
            *run.many("moe_route", logits, weights.get("choice_bias"), **self.routing._asdict())
        ]

    def partial(
        self,
        run: Pass,
        x: Tensor,
        weights: Tensors,
        shares: Tensor,
        chosen: Tensor,
        shared: Tensor | None = None,
    ) -> Tensor:
        """This rank's term of the result.

        Every rank of a tensor-parallel group has the same tokens, so each sees to the copies for
        its own column of the experts, and exchanges them only with the other ranks of that column.
        """
        parallel, load = run.place.parallel, self.load(run.tokens, run.place.parallel)
        run.count("experts")
        if self.weighs_input:
            x = run.op("mul", x, run.op("cast", shares, dtype=x.dtype))
            shares = run.table("ones", shares.shape, shares.dtype, lambda: [1] * run.tokens)
        column = self.count // parallel.ep * parallel.lockstep
        rows, ends, places = run.many(
            "moe_dispatch",
            x,
            chosen,
            num_experts=self.count,
            first_expert=run.place.column * column,
            local_experts=column,
            assumed_rows=load.sent,
        )
        # Only values need room for the worst case. Rows that no token fills are no work.
        has_values = current_device().values
        rows = rows if has_values else rows[: load.sent]
        if parallel.lockstep == 1:
            rows = self._apply(run, rows, ends, weights, load)
        else:
            group, size = run.place.data_group, parallel.lockstep
            capacity = rows.shape[0] * size if has_values else load.ends[-1]
            there: dict[str, Any] = {"group": group, "capacity": capacity}
            back: dict[str, Any] = {"group": group, "capacity": rows.shape[0], "axis": 1}
            rows, ends = run.collective("all_to_all_v", rows, run.reshaped(ends, size, -1), **there)
            rows = self._apply(run, rows, ends[:, -1], weights, load)
            rows, _ = run.collective("all_to_all_v", rows, ends, **back)
        return run.op("moe_combine", rows, shares, places, shared, assumed_rows=load.sent)

    def load(self, tokens: int, parallel: Parallel) -> ExpertLoad:
        """Every data-parallel rank is taken to have as many tokens as this one."""
        top_k, local, ep = self.routing.top_k, self.count // parallel.ep, parallel.ep
        all_tokens = tokens * parallel.lockstep
        rows = _busiest(all_tokens * top_k, ep, all_tokens * min(top_k, local))
        # An expert is missed by a token with probability 1 - top_k / count.
        reached = self.count * (1 - (1 - top_k / self.count) ** all_tokens)
        reached = max(min(_busiest(reached, ep, local, 1 - reached / self.count), rows), 1)
        # They are neighbours: at an even stride, they could all fall to the same few cores.
        ends = tuple(min(expert + 1, reached) * rows // reached for expert in range(local))
        columns = ep // parallel.lockstep
        return ExpertLoad(rows if parallel.lockstep == 1 else ceil(tokens * top_k / columns), ends)

    def _apply(
        self, run: Pass, rows: Tensor, ends: Tensor, weights: Tensors, load: ExpertLoad
    ) -> Tensor:
        def project(x: Tensor | Quantized, name: str) -> Tensor:
            attrs: dict[str, Any] = {"assumed_ends": load.ends, "padded": True}
            weight, scale = weights[name], weights.get(f"{name}_scale")
            x, bias = run.taken_by(name, x, weights), weights.get(f"{name}_bias")
            if isinstance(x, Quantized) and weights.schemes[name].is_mx:
                inputs = x.levels, weight, ends, x.scale, scale
                y = run.op("mx_grouped_matmul", *inputs, out_dtype=run.dtype, **attrs)
            elif isinstance(x, Quantized):
                kernel = "w4a8" if weight.dtype is DType.INT4 else "quant"
                scales = scale, x.scale
                y = run.op(
                    f"{kernel}_grouped_matmul",
                    x.levels,
                    weight,
                    ends,
                    *scales,
                    out_dtype=run.dtype,
                    **attrs,
                )
            elif scale is not None:
                y = run.op("weight_quant_grouped_matmul", x, weight, ends, scale, **attrs)
            else:
                return run.op("grouped_matmul", x, weight, ends, bias, **attrs)
            return y if bias is None else run.op("add", y, _by_row(run, bias, ends, y.shape[0]))

        up = project(rows, "experts_up")
        return project(
            self.activation.apply(run, up, wants_int8(weights, "experts_down")), "experts_down"
        )


def _busiest(total: float, ranks: int, most: int, spread: float = 1.0) -> int:
    """The expected largest of the ranks' shares, when each item goes to a rank at random.

    The largest of n normal values lies about √(2 ln n) - 0.65 deviations above their mean.
    """
    mean = total / ranks
    deviation = sqrt(mean * (1 - 1 / ranks) * spread)
    return min(round(mean + deviation * max(sqrt(2 * log(ranks)) - 0.65, 0)) or 1, most)


def _by_row(run: Pass, bias: Tensor, ends: Tensor, rows: int) -> Tensor:
    """The bias of each row's expert, for the kernels that take none."""
    numbers = run.table(("rows", rows), (rows, 1), DType.INT32, lambda: range(rows))
    is_past = run.op("greater_equal", numbers, ends[:-1])
    return run.op("embedding", bias, run.op("sum", is_past, axis=-1))


@dataclass(frozen=True)
class ExpertsBesideMlp:
    """Gemma 4 runs both on the residual stream, and normalises each result before it adds them."""

    mlp: Mlp
    experts: Experts

    def weights(self, hidden: int) -> Weights:
        """`router_norm` includes the router's factor of 1 / √hidden."""
        norms = gains(hidden, "router_norm", "experts_norm", "dense_out_norm", "experts_out_norm")
        scales = gains(self.experts.count, "expert_scales")
        return self.mlp.weights(hidden) | self.experts.weights(hidden) | norms | scales

    def forward(self, run: Pass, x: Tensor, weights: Tensors, residual: Tensor) -> Tensor:
        dense = run.norm(self.mlp.forward(run, x, weights, residual), weights["dense_out_norm"])
        shares, chosen = self.experts.route(
            run, run.norm(residual, weights["router_norm"]), weights
        )
        scales = run.op("gather", weights["expert_scales"], chosen)
        shares = run.op("mul", shares, run.op("cast", scales, dtype=shares.dtype))
        tokens = run.norm(residual, weights["experts_norm"])
        sparse = run.summed(self.experts.partial(run, tokens, weights, shares, chosen))
        return run.op("add", dense, run.norm(sparse, weights["experts_out_norm"]))
