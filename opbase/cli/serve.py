"""`opbase serve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from opbase.cli import language_models as shared
from opbase.cli import options
from opbase.cli.exits import fail_if
from opbase.cli.language_models import Mode, Subject, count
from opbase.core.errors import OpbaseError

if TYPE_CHECKING:
    from opbase.frontends.serving.service import Service
    from opbase.studies.layouts import Search


def _limit(meaning: str) -> Any:
    return Option(metavar="TIME", help=f"Search layouts for this P99 {meaning}")


def command(
    file: Annotated[
        Path,
        Argument(metavar="MODEL", help="A config.json, its folder, or a name such as qwen3-32b."),
    ],
    rate: Annotated[
        float | None, Option(metavar="R", help="Requests a second, arriving at random.")
    ] = None,
    concurrency: Annotated[
        int | None, count("--concurrency", "Clients that each wait for their answer.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Recorded requests, as CSV or JSON lines.")
    ] = None,
    requests: Annotated[int | None, count("--requests", "How many. [enough to settle]")] = None,
    prompt: shared.PromptOption = None,
    decode: shared.DecodeOption = None,
    prefix_hit: Annotated[
        float | None, Option(metavar="SHARE", help="How much of each prompt is already cached.")
    ] = None,
    ttft: Annotated[str | None, _limit("time to the first token, such as 2s.")] = None,
    tpot: Annotated[str | None, _limit("time for each later token, such as 50ms.")] = None,
    max_chips: Annotated[int | None, count("--max-chips", "The most to search. [256]")] = None,
    chip: options.ChipOption = None,
    settings: shared.SetOption = None,
    tp: shared.TpOption = None,
    dp: shared.DpOption = None,
    pp: shared.PpOption = None,
    ep: shared.EpOption = None,
    prefill_dp: Annotated[
        int | None, count("--prefill-dp", "Replicas in a pool that only prefills.")
    ] = None,
    prefill_tp: Annotated[int | None, count("--prefill-tp", "Their chips. [as --tp]")] = None,
    batch: Annotated[
        int | None, count("--batch", "The most sequences that a replica runs. [the engine's]")
    ] = None,
    dtype: shared.DtypeOption = None,
    kv_dtype: shared.KvDtypeOption = None,
    engine: shared.EngineOption = None,
    mtp: shared.MtpOption = None,
    acceptance: shared.AcceptanceOption = None,
    mode: shared.ModeOption = Mode.FUSED,
    every_step: shared.EveryStepOption = False,
    seed: Annotated[int, Option(min=0, metavar="N", help="For the arrivals.")] = 0,
    timing_only: Annotated[bool, Option("--timing-only", hidden=True)] = True,
    exact: options.ExactOption = False,
    jobs: options.JobsOption = 1,
    scheduler: options.SchedulerOption = None,
    as_json: options.JsonOption = False,
    out: options.OutOption = None,
) -> None:
    from opbase.frontends.model_files import is_onnx
    from opbase.frontends.serving import serve as serving
    from opbase.frontends.serving.load import make_load

    subject, searches = Subject.open(file, chip, settings), ttft is not None or tpot is not None
    if is_onnx(subject.path):
        raise OpbaseError("serve takes a language model's config.json, and not an .onnx file")
    if mode is Mode.BOTH:
        raise OpbaseError("serve takes one --mode at a time: fused or eager")
    pools = {"prefill_dp": prefill_dp, "prefill_tp": prefill_tp}
    unused = pools | {"every_step": every_step, "exact": exact}
    for name, value in (unused if searches else {"max_chips": max_chips}).items():
        if value is not None and value is not False:
            need = "a given layout, without" if searches else "a search, with"
            raise OpbaseError(f"--{name.replace('_', '-')} is for {need} --ttft or --tpot")
    if out is not None:
        from opbase.reporting.language_models.serving import check_folder

        check_folder(out)
    if batch is not None:
        subject.settings["engine.batch_sequences"] = batch
    split = subject.overridden(tp=tp, dp=dp, pp=pp, ep=ep)
    sizes = subject.overridden(
        rate=rate, concurrency=concurrency, requests=requests, prompt=prompt, decode=decode
    )
    chosen = {"dtype": dtype, "kv_dtype": kv_dtype, "mtp": mtp, "acceptance": acceptance}
    (plan,) = subject.deploy(mode, engine=engine, **chosen, **({} if searches else split))
    load = make_load(plan, trace=trace, prefix_hit=prefix_hit, seed=seed, **sizes)
    if not searches:
        service = serving.serve(plan, load, **pools, every_step=every_step, exact=exact)
        _show(subject, service, None, as_json, out)
        return
    from opbase.reporting.display.progress import showing_progress
    from opbase.studies.layouts import Targets, search_layouts

    with showing_progress() as progress:
        search = search_layouts(
            plan,
            load,
            Targets.parsed(ttft, tpot),
            split,
            max_chips=max_chips,
            jobs=jobs,
            scheduler=scheduler,
            progress=progress,
        )
    _show(subject, next(iter(search.layouts), None), search, as_json, out)
    fail_if(not search.layouts)


def _show(
    subject: Subject,
    best: "Service | None",
    search: "Search | None",
    as_json: bool,
    out: Path | None,
) -> None:
    from opbase.frontends.serving.vllm import vllm_commands

    model = str(subject.path.parent) if subject.path.stem == "config" else subject.name
    commands = vllm_commands(model, best) if best else []
    result = search or best
    assert result is not None
    data = result.to_json() | {"vllm_serve": "\n".join(commands) or None}
    if out is not None or not as_json:
        from opbase.reporting.display.overview import print_overview
        from opbase.reporting.language_models.serving import describe_serving, write_serving

        overview = describe_serving(subject.name, best, search, commands)
    if out is not None:
        write_serving(out, overview, data, search)
    if as_json:
        options.print_json(data)
    else:
        print_overview(overview)
