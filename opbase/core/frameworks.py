"""Framework files: what the software above the runtime costs the host, and the limits it sets."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from hwmodel.spec.chip import Chip, Fraction, Size, Time
from opbase.core.chips import load_chip
from opbase.core.documents import read_document
from opbase.core.errors import OpbaseError, unknown
from opbase.core.forms import Form, validated
from opbase.core.shipped import find_file, shipped_files, shipped_folder

Limit = Annotated[StrictInt, Field(gt=0, le=1 << 30)]


class Framework(Form):
    """What is left out costs nothing and limits nothing."""

    name: str
    description: str = ""
    call: Time | None = Field(None, description="One eager operator call; else `host.launch`")
    triton_call: Time | None = Field(None, description="One Triton launch; else `call`")
    collective: Time = Field(0.0, description="What an eager collective costs beyond `call`")
    experts: Time = Field(0.0, description="What an eager layer of experts costs beyond its calls")
    step: Time = Field(0.0, description="Scheduling and sampling, while the device waits")
    sequence: Time = Field(0.0, description="The same, for each sequence in a step")
    worker: Time = Field(0.0, description="How late a worker process starts a step, on average")
    graphs: Literal["fused", "decode", "none"] = Field(
        "fused", description="Which steps replay as graphs: all with fused kernels, or decode steps"
    )
    reserved_memory: Size | None = Field(None, description="What the driver and runtime keep")
    memory_utilization: Fraction = Field(1.0, description="The share of the rest that is used")
    batch_tokens: Limit | None = Field(None, description="The most tokens in one step")
    batch_sequences: Limit | None = Field(None, description="The most requests running at once")
    page: Limit = Field(1, description="The KV cache is handed out in pages of so many tokens")

    def call_us(self, chip: Chip) -> float:
        return chip.host.launch if self.call is None else self.call

    def step_us(self, sequences: int, workers: int) -> float:
        """The host's time between two steps.

        A step waits for its last worker, and the longest of n exponential delays is
        1 + 1/2 + ... + 1/n times their mean. A lone worker runs in the scheduler's process.
        """
        waiting_us = self.worker * sum(1 / n for n in range(2, workers + 1))
        return self.step + sequences * self.sequence + waiting_us

    def on(self, chip: Chip) -> Chip:
        """The chip as a program meets it under this framework: each launch costs one call."""
        return load_chip(chip, {"host.launch": f"{self.call_us(chip)} us"})

    def usable_bytes(self, chip: Chip) -> int:
        return int(max(chip.ddr.size - (self.reserved_memory or 0), 0) * self.memory_utilization)


FrameworkLike = Framework | str | Path


def load_framework(
    framework: FrameworkLike, settings: Mapping[str, object] | None = None, folder: Path = Path()
) -> Framework:
    """By name or file. `settings` override its keys, as in {"batch_tokens": 2048}."""
    if not isinstance(framework, FrameworkLike):
        raise OpbaseError(f"an engine is a name such as 'vllm', or a file, not {framework!r}")
    if not isinstance(framework, Framework):
        path = find_file("frameworks", framework, folder)
        framework = _shipped(path) if path.parent == shipped_folder("frameworks") else _read(path)
    if not settings:
        return framework
    data = _as_written(framework) | dict(settings)
    return validated(Framework, data, lambda _, problem: OpbaseError(f"engine setting: {problem}"))


def _as_written(framework: Framework) -> dict[str, Any]:
    return framework.model_dump(exclude_unset=True)


def _read(path: Path) -> Framework:
    """`extends` names a shipped framework, which gives the keys that the file leaves out."""
    document = read_document(path)
    data = {"name": path.stem} | {k: v for k, v in document.data.items() if v is not None}
    if (base := data.pop("extends", None)) is not None:
        shipped = shipped_files("frameworks")
        if str(base) not in shipped:
            raise document.error(("extends",), unknown("shipped engine", base, shipped))
        data = _as_written(_shipped(shipped[base])) | data
    return validated(Framework, data, document.error)


_shipped = cache(_read)
