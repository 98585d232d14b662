"""`opbase model`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from opbase.cli import options
from opbase.cli.run import show_run
from opbase.core.errors import OpbaseError

if TYPE_CHECKING:
    from hwmodel.spec.chip import Chip
    from opbase.core.dtypes import Array
    from opbase.frontends.result import RunResult, VariantResult


class Mode(StrEnum):
    FUSED = "fused"
    EAGER = "eager"
    BOTH = "both"

    @property
    def fusing(self) -> list[bool]:
        return [True, False] if self is Mode.BOTH else [self is Mode.FUSED]


class _Job(NamedTuple):
    """What both kinds of file are run with."""

    path: Path
    chip: "Chip"
    settings: dict[str, Any]
    dtype: str | None
    mode: Mode
    exact: bool
    as_json: bool
    out: Path | None

    def result(self, runs: list["VariantResult"]) -> "RunResult":
        from opbase.frontends.result import RunResult

        runs[0].name = "default"
        name = self.path.absolute().parent.name if self.path.stem == "config" else ""
        return RunResult(name or self.path.stem, self.chip, {run.name: run for run in runs})

    def write(self, result: "RunResult", **more: Any) -> None:
        if self.out is not None:
            from opbase.reporting.outputs import write_run

            write_run(result, self.out, **more)


def _count(name: str, meaning: str) -> Any:
    return Option(name, metavar="N", help=meaning, show_default=False)


def model(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="An .onnx file, a config.json, its folder, or a name such as qwen3-8b.",
        ),
    ],
    chip: options.ChipOption = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Set an ONNX dimension, a key of the config, or chip.PATH. Repeatable.",
        ),
    ] = None,
    batch: Annotated[int | None, _count("--batch", "Sequences or images at once. [1]")] = None,
    prompt: Annotated[
        int | None, _count("--prompt", "Tokens in each prompt. [config: 512]")
    ] = None,
    decode: Annotated[
        int | None, _count("--decode", "Config: steps after the prompt. [128]")
    ] = None,
    tp: Annotated[int | None, _count("--tp", "Config: chips to split the model over. [1]")] = None,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="fp16, bf16, fp32 or, for a config, w8a8.")
    ] = None,
    mode: Annotated[
        Mode, Option(case_sensitive=False, help="Fused kernels in a graph, or plain launches.")
    ] = Mode.FUSED,
    every_step: Annotated[
        bool, Option("--every-step", help="Config: simulate all decode steps, not a sample.")
    ] = False,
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
    """Run an ONNX file, or time a language model from its Hugging Face config."""
    from opbase.core.chips import load_chip
    from opbase.frontends.model_files import is_onnx, model_file
    from opbase.runtime.device import DEFAULT_CHIP

    path, given = model_file(file), options.parse_settings(settings)
    of_chip = {k.removeprefix("chip."): given.pop(k) for k in [*given] if k.startswith("chip.")}
    loaded = load_chip(str(given.pop("chip", chip or DEFAULT_CHIP)), of_chip)
    job = _Job(path, loaded, given, dtype, mode, exact, as_json, out)
    if is_onnx(path):
        _refuse(path, {"--decode": decode, "--tp": tp != 1 and tp, "--every-step": every_step})
        _run_onnx(job, inputs or [], batch, prompt, seed, values=not timing_only)
    else:
        _refuse(path, {"--input": inputs})
        sizes = {"batch": batch, "prompt": prompt, "decode": decode, "tp": tp}
        _time_config(job, sizes, sampled=not every_step)


def _refuse(path: Path, given: dict[str, object]) -> None:
    for option, value in given.items():
        if value:
            raise OpbaseError(f"{option} does not apply to a {path.suffix} file; leave it out")


def _run_onnx(
    job: _Job, files: list[str], batch: int | None, prompt: int | None, seed: int, *, values: bool
) -> None:
    from opbase.frontends.launching import float_dtype
    from opbase.frontends.onnx.importer import load_network
    from opbase.frontends.onnx.inputs import Inputs
    from opbase.frontends.onnx.running import run_network

    dtype = None if job.dtype is None else float_dtype(job.dtype, job.chip)
    network = load_network(job.path)
    if len(network.inputs) == 1:
        files = [each if "=" in each else f"{network.inputs[0].name}={each}" for each in files]
    inputs = Inputs(network, dict(map(_input, files)), job.settings, batch, prompt, seed)
    runs = [
        run_network(
            network, inputs, job.chip, dtype=dtype, fused=fused, values=values, exact=job.exact
        )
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


def _time_config(job: _Job, sizes: dict[str, int | None], *, sampled: bool) -> None:
    from opbase.frontends.huggingface.config import read_config
    from opbase.frontends.huggingface.deployment import deploy
    from opbase.frontends.huggingface.estimate import estimate

    sizes |= {key: job.settings.pop(key) for key in sizes if key in job.settings}
    dtype = str(job.settings.pop("dtype")) if "dtype" in job.settings else job.dtype
    architecture = read_config(job.path, job.settings)
    plans = [deploy(architecture, job.chip, dtype=dtype, fused=f, **sizes) for f in job.mode.fusing]
    estimates = [
        estimate(architecture, p, job.chip, exact=job.exact, sampled=sampled) for p in plans
    ]
    result = job.result([each.run for each in estimates])
    first, *others = (each.to_json() for each in estimates)
    data = first | {each["mode"]: each for each in others}
    job.write(result, data={"estimate.json": data})
    if job.as_json:
        options.print_json(data)
    else:
        from opbase.reporting.deployment import print_estimates

        print_estimates(result.name, estimates)
