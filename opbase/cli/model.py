"""`opbase model`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from opbase.cli import language_models as shared
from opbase.cli import options
from opbase.cli.language_models import Mode, Subject
from opbase.cli.run import show_run
from opbase.core.errors import OpbaseError

if TYPE_CHECKING:
    from opbase.core.dtypes import Array
    from opbase.frontends.result import RunResult, VariantResult


class _Job(NamedTuple):
    """What both kinds of file are run with."""

    subject: Subject
    mode: Mode
    exact: bool
    as_json: bool
    out: Path | None

    def result(self, runs: list["VariantResult"]) -> "RunResult":
        from opbase.frontends.result import RunResult

        runs[0].name = "default"
        return RunResult(self.subject.name, self.subject.chip, {run.name: run for run in runs})

    def write(self, result: "RunResult", **more: Any) -> None:
        if self.out is not None:
            from opbase.reporting.outputs import write_run

            write_run(result, self.out, **more)


def command(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="An .onnx file, a config.json, its folder, or a name such as qwen3-8b.",
        ),
    ],
    chip: options.ChipOption = None,
    settings: shared.SetOption = None,
    batch: Annotated[
        int | None, shared.count("--batch", "Sequences or images at once. [1]")
    ] = None,
    prompt: shared.PromptOption = None,
    decode: shared.DecodeOption = None,
    tp: shared.TpOption = None,
    dp: shared.DpOption = None,
    pp: shared.PpOption = None,
    ep: shared.EpOption = None,
    dtype: shared.DtypeOption = None,
    kv_dtype: shared.KvDtypeOption = None,
    engine: shared.EngineOption = None,
    mtp: shared.MtpOption = None,
    acceptance: shared.AcceptanceOption = None,
    mode: shared.ModeOption = Mode.FUSED,
    every_step: shared.EveryStepOption = False,
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="NAME=FILE", help="ONNX: an input, as .npy. Repeatable."),
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="ONNX: for the other inputs.")] = 0,
    timing_only: options.TimingOnlyOption = False,
    exact: options.ExactOption = False,
    as_json: options.JsonOption = False,
    out: options.OutOption = None,
) -> None:
    from opbase.frontends.model_files import is_onnx

    job = _Job(Subject.open(file, chip, settings), mode, exact, as_json, out)
    path, split = job.subject.path, {"tp": tp, "dp": dp, "pp": pp, "ep": ep}
    served = {"kv_dtype": kv_dtype, "engine": engine, "mtp": mtp, "acceptance": acceptance}
    if is_onnx(path):
        used = {key: n != 1 and n for key, n in split.items()} | served
        _refuse(path, used | {"engine": engine != "none" and engine, "decode": decode})
        _refuse(path, {"every_step": every_step})
        _run_onnx(job, inputs or [], batch, prompt, seed, dtype, values=not timing_only)
    else:
        _refuse(path, {"input": inputs})
        sizes = job.subject.overridden(batch=batch, prompt=prompt, decode=decode)
        _time_config(job, sizes, {"dtype": dtype, **split, **served}, every_step)


def _refuse(path: Path, given: dict[str, object]) -> None:
    for name, value in given.items():
        if value:
            option = f"--{name.replace('_', '-')}"
            raise OpbaseError(f"{option} does not apply to a {path.suffix} file; leave it out")


def _run_onnx(
    job: _Job,
    files: list[str],
    batch: int | None,
    prompt: int | None,
    seed: int,
    dtype_name: str | None,
    *,
    values: bool,
) -> None:
    from opbase.frontends.launching import float_dtype
    from opbase.frontends.onnx.importer import load_network
    from opbase.frontends.onnx.inputs import Inputs
    from opbase.frontends.onnx.running import run_network

    path, chip, settings = job.subject
    dtype = None if dtype_name is None else float_dtype(dtype_name, chip)
    network = load_network(path)
    if len(network.inputs) == 1:
        files = [each if "=" in each else f"{network.inputs[0].name}={each}" for each in files]
    inputs = Inputs(network, dict(map(_input, files)), settings, batch, prompt, seed)
    runs = [
        run_network(network, inputs, chip, dtype=dtype, fused=fused, values=values, exact=job.exact)
        for fused in job.mode.fusing
    ]
    result = job.result(runs)
    if job.out is not None and values:
        for name, constant in inputs.constants.items():
            runs[0].outputs.setdefault(name, constant.read())
    job.write(result)
    show_run(result, job.as_json, {})


def _input(assignment: str) -> tuple[str, "Array"]:
    from opbase.frontends.workload.arrays import open_array

    name, _, file = assignment.partition("=")
    if not (name and file):
        raise OpbaseError(f"--input needs NAME=FILE, such as x=x.npy, not {assignment!r}")
    return name, open_array(Path(file).expanduser())


def _time_config(
    job: _Job, sizes: dict[str, Any], chosen: dict[str, Any], every_step: bool
) -> None:
    from opbase.frontends.serving.batch import Batch
    from opbase.frontends.serving.estimate import estimate

    estimates = [
        estimate(plan, Batch.checked(plan, **sizes), every_step=every_step, exact=job.exact)
        for plan in job.subject.deploy(job.mode, **chosen)
    ]
    first, *others = (each.to_json() for each in estimates)
    data = first | {each["mode"]: each for each in others}
    if job.out is not None or not job.as_json:
        from opbase.reporting.display.overview import print_overview
        from opbase.reporting.language_models.estimates import describe_estimates

        overview = describe_estimates(job.subject.name, estimates)
    if job.out is not None:
        runs, steps = zip(*(each.traced() for each in estimates), strict=True)
        overview = overview._replace(traced=steps[0])
        job.write(job.result([*runs]), overview=overview, data={"estimate.json": data})
    if job.as_json:
        options.print_json(data)
    else:
        print_overview(overview)
