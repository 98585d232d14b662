"""How a workload states its claims. `opbase.studies.gates.claims` judges them."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from opbase.core.errors import unknown
from opbase.core.forms import Fault, Form
from opbase.frontends.result import SERVING_FIGURES
from opbase.frontends.workload.fields import Formula

SERVING = {key.removesuffix("_us"): key for key in SERVING_FIGURES}
METRICS = (
    "time", "device_time", "cycles", "instructions", "memory", "utilization", "bandwidth",
    "speedup", "memory_ratio", "output_difference", *SERVING,
)  # fmt: skip
COMPARING = ("speedup", "memory_ratio", "output_difference")
RESOURCES = {
    "utilization": ("cube", "vector", "ddr", "sram", "h2d", "d2h", "host"),
    "bandwidth": ("ddr", "sram", "h2d", "d2h"),
}
# The metrics that `run --json` prints under other keys.
JSON_KEYS = {"time": "time_us", "device_time": "device_us", "memory": "peak_memory_bytes"}
JSON_KEYS |= SERVING
_SPELLINGS = {"utilisation": "utilization", "speed_up": "speedup", "peak_memory": "memory"}
_SPELLINGS |= {key: metric for metric, key in JSON_KEYS.items()}


def _metric(written: Any) -> str:
    word = str(written).lower().replace("-", "_")
    if _SPELLINGS.get(word, word) not in METRICS:
        raise ValueError(unknown("metric", written, METRICS))
    return _SPELLINGS.get(word, word)


def _resource(written: str) -> str:
    return {"l2": "sram", "hbm": "ddr"}.get(written.lower(), written.lower())


class Claim(Form):
    metric: Annotated[str, BeforeValidator(_metric), WithJsonSchema({"enum": list(METRICS)})]
    name: str | None = Field(None, description="What reports call the claim")
    variant: str = Field("default", description="The variant that it is about")
    baseline: str | None = Field(None, description="The variant that it is compared with")
    resource: Annotated[str, AfterValidator(_resource)] | None = Field(
        None, description="Whose utilization or bandwidth"
    )
    min: Formula = None
    max: Formula = None
    equals: Formula = Field(None, description="The value, give or take `tolerance`")
    tolerance: Formula = Field(None, description="A share such as 5%, or an amount such as 2 us")
    when: Formula = Field(True, description="The claim is made only if this holds")

    @property
    def title(self) -> str:
        subject = f"{self.resource} {self.metric}" if self.resource else self.metric
        against = f" against {self.baseline}" if self.baseline else ""
        return self.name or f"{subject} of {self.variant}{against}"

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.min is None and self.max is None and self.equals is None:
            raise Fault((), "a claim needs `min`, `max` or `equals`")
        if self.equals is not None and (self.min is not None or self.max is not None):
            raise Fault(("equals",), "give `equals`, or `min` and `max`, but not both")
        if self.metric in COMPARING and self.baseline is None:
            raise Fault((), f"{self.metric} needs a `baseline`: the variant to compare with")
        if self.metric not in COMPARING and self.baseline is not None:
            raise Fault(("baseline",), f"only {', '.join(COMPARING)} take a `baseline`")
        resources = RESOURCES.get(self.metric, ())
        if resources and self.resource is None:
            raise Fault((), f"{self.metric} needs a `resource`: one of {', '.join(resources)}")
        if self.resource is not None and self.resource not in resources:
            raise Fault(("resource",), unknown(f"{self.metric} resource", self.resource, resources))
        return self
