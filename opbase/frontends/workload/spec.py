"""The keys at the top of a workload file."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from opbase.core.errors import unknown
from opbase.core.forms import Fault, Form
from opbase.frontends.workload.claims import Claim
from opbase.frontends.workload.fields import Formula, Indexable, Label, Name, References
from opbase.frontends.workload.steps.base import Steps
from opbase.frontends.workload.tensors import TensorSpec

DEFAULT_VARIANT = "default"
CHIP_PREFIX = "chip."
FORMAT_VERSION = 1


def _counted(streams: Any) -> Any:
    return dict.fromkeys(map(str, streams)) if isinstance(streams, list) else streams


class WorkloadSpec(Form):
    """An opbase workload."""

    version: int = Field(FORMAT_VERSION, description="Of the format")
    name: str | None = Field(None, description="The file's name if left out")
    description: str = ""
    chip: Any = Field(None, description="A name, a file, or the keys of a chip file")
    seed: Formula = Field(0, description="Of the random values")
    timing_only: Formula = Field(False, description="For sizes whose values no host could hold")
    cold: Formula = Field(False, description="Charges for loading kernels and growing the pool")
    ranks: Formula = Field(None, description="Devices that each run the steps, seeing `rank`")
    params: dict[Name, Any] = Field({})
    tensors: dict[Indexable, TensorSpec] = Field({}, description="They exist at time zero")
    streams: Annotated[
        dict[Indexable, Formula | None],
        BeforeValidator(_counted, json_schema_input_type=list[str] | dict[str, int | str | None]),
    ] = Field({}, description="Names, or names with the size of each family")
    steps: Steps = Field(min_length=1)
    outputs: References = Field([])
    variants: dict[Label, dict[str, Any] | None] = Field(
        {}, description="Each overrides params, the chip, or a setting such as chip.clock"
    )
    claims: list[Claim] = Field([])

    @property
    def variant_names(self) -> list[str]:
        return list(dict.fromkeys([DEFAULT_VARIANT, *self.variants]))

    @model_validator(mode="before")
    @classmethod
    def _is_a_known_version(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("version") not in (None, FORMAT_VERSION):
            raise Fault(
                ("version",),
                f"this opbase reads version {FORMAT_VERSION} of the format, "
                f"not {data['version']!r}; upgrade opbase",
            )
        return data

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        for variant, overrides in self.variants.items():
            for key in overrides or ():
                if key not in self.params and key.partition(".")[0] != "chip":
                    raise Fault(("variants", variant, key), unknown("param", key, self.params))
        if "chip" in self.params:
            raise Fault(("params", "chip"), "'chip' always means the chip; rename the param")
        names = self.variant_names
        for number, claim in enumerate(self.claims):
            if claim.metric == "output_difference" and not self.outputs:
                raise Fault(("claims", number), "output_difference needs `outputs` to compare")
            for key, name in (("variant", claim.variant), ("baseline", claim.baseline)):
                if name is not None and name not in names:
                    raise Fault(("claims", number, key), unknown("variant", name, names))
        return self
