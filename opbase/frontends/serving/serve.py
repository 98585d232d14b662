"""Serving a load with a given layout."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from opbase.core.chips import ChipLike, load_chip
from opbase.frontends.huggingface.config.reading import read_config
from opbase.frontends.huggingface.deployment import Deployment, deploy
from opbase.frontends.model_files import model_file
from opbase.frontends.serving.instance import Instance
from opbase.frontends.serving.load import Load, make_load
from opbase.frontends.serving.service import Service
from opbase.frontends.serving.simulation import Pool, simulate
from opbase.runtime.device import DEFAULT_CHIP

LOAD_KEYS = ("rate", "concurrency", "trace", "requests", "prompt", "decode", "prefix_hit", "seed")


def serve(
    plan: Deployment,
    load: Load,
    *,
    prefill_dp: int | None = None,
    prefill_tp: int | None = None,
    every_step: bool = False,
    exact: bool = False,
) -> Service:
    """With `prefill_dp` or `prefill_tp`, prompts go to a pool of their own."""
    pool, prefill_pool = Pool(Instance(plan, load, every_step, exact), plan), None
    if prefill_dp is not None or prefill_tp is not None:
        parallel = plan.parallel
        tp = parallel.tp if prefill_tp is None else prefill_tp
        ep = parallel.ep
        if ep > 1 and prefill_dp is not None:
            ep = min(ep, tp * prefill_dp)
        own = plan.split(tp=tp, dp=prefill_dp, pp=parallel.pp, ep=ep)
        prompts = replace(load, decodes=load.decodes * 0)
        prefill_pool = Pool(Instance(own, prompts, every_step, exact), own)
    return simulate(load, pool, prefill_pool)


def serve_model(config: str | Path, chip: ChipLike = DEFAULT_CHIP, **options: Any) -> Service:
    """`opbase serve` with a given layout. Its options are keywords, as in `rate=4, tp=2`."""
    of_load = {key: options.pop(key, None) for key in LOAD_KEYS}
    pools = {key: options.pop(key, None) for key in ("prefill_dp", "prefill_tp", "every_step")}
    plan = deploy(read_config(model_file(config)), load_chip(chip), **options)
    return serve(plan, make_load(plan, **of_load), **pools)
