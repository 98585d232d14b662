"""The options that `model` and `serve` share, and the deployment that they describe."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from opbase.cli import options

if TYPE_CHECKING:
    from hwmodel.spec.chip import Chip
    from opbase.frontends.huggingface.deployment import Deployment


class Mode(StrEnum):
    FUSED = "fused"
    EAGER = "eager"
    BOTH = "both"

    @property
    def fusing(self) -> list[bool]:
        return [True, False] if self is Mode.BOTH else [self is Mode.FUSED]


def count(name: str, meaning: str) -> Any:
    return Option(name, metavar="N", help=meaning, show_default=False)


SetOption = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set an ONNX dimension, a key of the config, chip.PATH or engine.KEY. Repeatable.",
    ),
]
PromptOption = Annotated[int | None, count("--prompt", "Tokens in each prompt. [config: 512]")]
DecodeOption = Annotated[int | None, count("--decode", "Config: tokens after the first. [128]")]
TpOption = Annotated[int | None, count("--tp", "Config: chips that split each layer. [1]")]
DpOption = Annotated[int | None, count("--dp", "Config: replicas that share the requests. [1]")]
PpOption = Annotated[int | None, count("--pp", "Config: pipeline stages. [1]")]
EpOption = Annotated[int | None, count("--ep", "Config: chips that share out the experts. [1]")]
DtypeOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="fp16, bf16, fp32 or, for a config, w8a8, w8a16, w4a8, w4a16, mxfp8, mxfp4.",
    ),
]
KvDtypeOption = Annotated[
    str | None, Option(metavar="NAME", help="Config: int8, or auto for the activations' type.")
]
EngineOption = Annotated[
    str | None, Option(metavar="NAME|FILE", help="Config: vllm, vllm-eager or none. [vllm]")
]
MtpOption = Annotated[int | None, count("--mtp", "Config: tokens to draft in each step. [0]")]
AcceptanceOption = Annotated[
    float | None, Option(metavar="SHARE", help="Config: how often a drafted token is right.")
]
ModeOption = Annotated[Mode, Option(case_sensitive=False, help="Fused kernels, or basic ones.")]
EveryStepOption = Annotated[
    bool, Option("--every-step", help="Config: simulate each step, and interpolate none.")
]


class Subject(NamedTuple):
    """A model's file and its chip, with the settings that are left for the model."""

    path: Path
    chip: "Chip"
    settings: dict[str, Any]

    @classmethod
    def open(cls, file: Path, chip: str | None, assignments: list[str] | None) -> "Subject":
        from opbase.core.chips import load_chip
        from opbase.frontends.model_files import model_file
        from opbase.runtime.device import DEFAULT_CHIP

        path, given = model_file(file), options.parse_settings(assignments)
        of_chip = _taken(given, "chip.")
        return cls(path, load_chip(str(given.pop("chip", chip or DEFAULT_CHIP)), of_chip), given)

    @property
    def name(self) -> str:
        folder = self.path.absolute().parent.name if self.path.stem == "config" else ""
        return folder or self.path.stem

    def overridden(self, **values: Any) -> dict[str, Any]:
        """Options may also be given with --set, which wins."""
        return {key: self.settings.pop(key, value) for key, value in values.items()}

    def deploy(self, mode: Mode, **chosen: Any) -> list["Deployment"]:
        """One for each mode."""
        from opbase.core.frameworks import load_framework
        from opbase.frontends.huggingface.config.reading import read_config
        from opbase.frontends.huggingface.deployment import DEFAULT_ENGINE, deploy

        chosen, of_engine = self.overridden(**chosen), _taken(self.settings, "engine.")
        chosen["engine"] = load_framework(str(chosen["engine"] or DEFAULT_ENGINE), of_engine)
        model = read_config(self.path, self.settings)
        return [deploy(model, self.chip, fused=fused, **chosen) for fused in mode.fusing]


def _taken(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {k.removeprefix(prefix): settings.pop(k) for k in [*settings] if k.startswith(prefix)}
