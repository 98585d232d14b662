"""The `vllm serve` command for a simulated deployment."""

import json
import shlex
from math import ceil

from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.serving.load import Load
from opbase.frontends.serving.service import Service


def vllm_commands(model: str, service: Service) -> list[str]:
    """One for each pool."""
    if service.prefill_plan is None:
        return [_command(model, service.plan, service.load)]
    pools = {"kv_producer": service.prefill_plan, "kv_consumer": service.plan}
    return [_command(model, plan, service.load, role) for role, plan in pools.items()]


def _command(model: str, plan: Deployment, load: Load, role: str | None = None) -> str:
    parallel, framework = plan.parallel, plan.framework
    drafts = {"method": "mtp", "num_speculative_tokens": plan.drafted}
    transfer = {"kv_connector": "MooncakeConnectorV1", "kv_role": role}
    is_quantized = plan.precision != plan.dtype.label
    # With experts, vLLM's data-parallel ranks always share them. Replicas are separate servers.
    data = parallel.lockstep if plan.model.expert_count else parallel.dp
    flags = {
        "tensor-parallel-size": parallel.tp,
        "data-parallel-size": data > 1 and data,
        "pipeline-parallel-size": parallel.pp > 1 and parallel.pp,
        "enable-expert-parallel": parallel.ep > 1,
        "dtype": plan.dtype.label,
        "quantization": is_quantized and plan.model.quantizer != "compressed-tensors" and "ascend",
        "max-model-len": min(ceil((load.longest.tokens + 1) / 1024) * 1024, plan.model.positions),
        "max-num-seqs": framework.batch_sequences,
        "max-num-batched-tokens": framework.batch_tokens,
        "gpu-memory-utilization": framework.memory_utilization < 1 and framework.memory_utilization,
        "enable-prefix-caching": load.prefix_hit > 0,
        "enforce-eager": framework.graphs == "none",
        "speculative-config": plan.drafted and json.dumps(drafts),
        "kv-transfer-config": role and json.dumps(transfer),
    }
    words = ["vllm", "serve", model]
    for name, value in flags.items():
        if value:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    servers = parallel.dp // data
    return shlex.join(words) + (
        f"  # {servers} such servers, behind a router" if servers > 1 else ""
    )
