"""The laws that any server obeys, and each mechanism of ours against a case worked by hand."""

import re
from functools import cache

import numpy as np
import pytest

import opbase as ob
from opbase.core.frameworks import load_framework
from opbase.frontends.huggingface.config.reading import read_config
from opbase.frontends.huggingface.deployment import deploy
from opbase.frontends.model_files import model_file
from opbase.frontends.serving.batch import Batch
from opbase.frontends.serving.estimate import estimate
from opbase.frontends.serving.load import Load, make_load
from opbase.frontends.serving.scheduler import Limits, Request, Scheduler
from opbase.frontends.serving.serve import serve
from opbase.studies.layouts import Targets, search_layouts

CHIP = ob.load_chip("ascend910b2")
MODEL = read_config(model_file("llama-3.1-8b"), {"vocab_size": 1000})
LAYERS = 32 * 4096 * (4096 + 2 * 1024 + 4096 + 3 * 14336)
PROMPT, DECODE = 128, 40
ENGINE = {"batch_tokens": 128, "batch_sequences": 16, "call": "10 us", "collective": "0 us"}


def plan_of(**options):
    return deploy(MODEL, CHIP, engine=load_framework("vllm", ENGINE), **options)


@cache
def served(dp=1, pp=1, prefill_dp=None, **load):
    plan = plan_of(dp=dp, pp=pp)
    load = make_load(plan, **{"prompt": PROMPT, "decode": DECODE, "requests": 120} | load)
    return serve(plan, load, prefill_dp=prefill_dp)


@pytest.mark.parametrize("pp", [1, 2])
def test_one_request_at_a_time_equals_a_batch_of_one(pp):
    service = served(pp=pp, concurrency=1, requests=2)
    alone = estimate(plan_of(pp=pp), Batch(1, PROMPT, DECODE))
    assert service.ttft.each_us == pytest.approx(alone.prefill.time_us, rel=1e-9)
    assert service.tpot.each_us == pytest.approx(alone.decode.time_us, rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"dp": 2}, {"pp": 2}, {"prefill_dp": 1}], ids=str)
@pytest.mark.parametrize("clients", [6, 24])
def test_littles_law(clients, options):
    service = served(concurrency=clients, **options)
    seconds = service.latency.each_us.mean() / 1e6
    assert service.requests_per_second * seconds == pytest.approx(clients, rel=0.03)


def test_the_chunks_of_a_prompt_follow_each_other_through_a_pipeline():
    """Four chunks through two stages take five turns, where one stage takes eight."""
    one, two = (served(pp=pp, concurrency=1, requests=1, prompt=512, decode=0) for pp in (1, 2))
    assert two.ttft.p99 == pytest.approx(one.ttft.p99 * 5 / 8, rel=0.05)
    assert two.ttft.p99 == pytest.approx(estimate(plan_of(pp=2), Batch(1, 512, 0)).prefill.time_us)


def test_clients_start_at_once_and_queue_for_their_first_tokens():
    """A step takes one prompt, so the nth client waits for n steps."""
    lone, burst = (served(concurrency=n, requests=n, decode=0).ttft.each_us for n in (1, 5))
    assert burst == pytest.approx(lone[0] * np.arange(1, 6))


def test_a_clients_next_request_waits_for_the_step_under_way():
    alone, shared = (served(concurrency=n, requests=4) for n in (1, 2))
    assert shared.ttft.each_us[2:].min() > alone.ttft.p99 + 0.99 * alone.tpot.p99


def test_no_load_beats_the_cube_or_ddr():
    flood = served(rate=1e6)
    cube_seconds = (PROMPT + DECODE) * LAYERS / (24 * 16**3 * 1.8e9)
    # At most 16 sequences share one reading of the weights.
    ddr_seconds = DECODE / 16 * 2 * LAYERS / 1.6e12
    assert 0.4 < flood.requests_per_second * max(cube_seconds, ddr_seconds) < 1
    assert "the engine allows 16 sequences" in flood.overload


def test_a_light_load_is_served_at_its_rate_and_replicas_share_a_heavy_one():
    assert served(rate=1).requests_per_second == pytest.approx(1, rel=0.03)
    assert served(rate=1).overload is None
    one, two = served(rate=1e6), served(rate=1e6, dp=2)
    assert two.requests_per_second == pytest.approx(2 * one.requests_per_second, rel=0.1)


def test_a_pool_for_prefill_keeps_it_out_of_the_decode_steps():
    together, apart = served(concurrency=6), served(concurrency=6, prefill_dp=1)
    assert apart.chips == 2
    assert apart.tpot.p99 < together.tpot.p99


def test_a_prefix_hit_skips_whole_pages():
    cold, warm = (
        served(concurrency=1, requests=1, prompt=384, decode=0, prefix_hit=share)
        for share in (0, 0.9)
    )
    assert warm.ttft.p99 == pytest.approx(cold.ttft.p99 / 3, rel=0.05)


def test_interpolated_steps_are_within_two_percent_of_all():
    plan, rng = plan_of(), np.random.default_rng(0)
    load = Load(rng.integers(20, 200, 4), rng.integers(2, 6, 4), np.arange(4) * 1e4)
    quick, whole = (serve(plan, load, every_step=each) for each in (False, True))
    for figure in ("ttft_us", "tpot_us", "tokens_per_second"):
        assert quick.figures[figure] == pytest.approx(whole.figures[figure], rel=0.02)


def steps_of(requests, tokens, pages):
    """Each step's chunks and its decoding lengths, with pages of 4 tokens."""
    scheduler = Scheduler(Limits(tokens, 8, pages, lambda n: int(np.ceil(n / 4).sum()), 1))
    for prompt, outputs in requests:
        scheduler.submit(Request(0, prompt, outputs))
    steps = []
    while scheduler.plan():
        step = scheduler.step(1)
        steps.append(([chunk[:2] for chunk in step.chunks], step.contexts.tolist()))
        scheduler.advance(1, len(steps))
    return steps


def test_prompts_fill_the_tokens_that_decoding_leaves():
    assert steps_of([(3, 3), (9, 2)], tokens=5, pages=99) == [
        ([(3, 0), (2, 0)], []),
        ([(4, 2)], [3]),
        ([(3, 6)], [4]),
        ([], [9]),
    ]


def test_the_newest_sequence_gives_up_its_pages_and_starts_over():
    assert steps_of([(4, 3), (3, 4)], tokens=99, pages=3) == [
        ([(4, 0), (3, 0)], []),
        ([], [4, 3]),
        ([], [5]),  # the second would need a second page, and there are only three
        ([(5, 0)], []),
        ([], [5]),
    ]


def test_the_search_gives_the_fewest_replicas_that_meet_the_limits():
    plan, targets = plan_of(), Targets(100e3, 20e3)
    load = make_load(plan, rate=50, prompt=PROMPT, decode=DECODE, requests=300)
    (best,) = search_layouts(plan, load, targets, {"tp": 1, "pp": 1}).layouts
    same, fewer = (serve(plan_of(dp=best.chips - n), load) for n in (0, 1))
    assert same.figures == best.figures
    assert not targets.misses(same.ttft.p99, same.tpot.p99)
    assert targets.misses(fewer.ttft.p99, fewer.tpot.p99)


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (
            Targets(tpot_us=5e3),
            r"even one request alone takes [\d.]+ ms a token, \d+% of it in linear, bound by ddr",
        ),
        (Targets(ttft_us=1e9), "2 chips cannot keep up; the engine allows 16"),
    ],
)
def test_a_load_that_cannot_be_met_says_what_limits_it(targets, cause):
    """Five requests are over before a queue can grow, and must not pass for that."""
    load = make_load(plan_of(), rate=500, prompt=PROMPT, decode=DECODE, requests=5)
    search = search_layouts(plan_of(), load, targets, {"tp": 1, "pp": 1}, max_chips=2)
    assert re.search(cause, search.limit)
