"""The parameters of a chip. Each is a physical quantity; `configs/` gives values and origins."""

from functools import cached_property, partial
from typing import Annotated, Any, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from hwmodel.spec import units


def _with_unit(unit: str, scale: float, value: float) -> str:
    return f"{value / scale:.12g} {unit}"


def _written_in(dimension: units.Dimension, unit: str) -> PlainSerializer:
    return PlainSerializer(partial(_with_unit, unit, dimension.scales[unit]), return_type=str)


def _parsed(dimension: units.Dimension) -> BeforeValidator:
    return BeforeValidator(dimension.parse, json_schema_input_type=str)


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


_whole_bytes = BeforeValidator(
    lambda value: round(units.SIZE.parse(value)), json_schema_input_type=str | int
)
Size = Annotated[int, Field(gt=0), _whole_bytes]
Time = Annotated[float, Field(ge=0), _parsed(units.TIME), _written_in(units.TIME, "us")]
Cycles = Annotated[float, Field(ge=0), _parsed(units.CYCLES), _written_in(units.CYCLES, "cycles")]
Width = Annotated[float, Field(gt=0), _parsed(units.WIDTH), _written_in(units.WIDTH, "B/cycle")]
Frequency = Annotated[
    float, Field(gt=0), _parsed(units.FREQUENCY), _written_in(units.FREQUENCY, "MHz")
]
Bandwidth = Annotated[
    float, Field(gt=0), _parsed(units.BANDWIDTH), _written_in(units.BANDWIDTH, "GB/s")
]
Fraction = Annotated[float, Field(gt=0, le=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Amount = TypeVar("Amount", float, NDArray[np.float64])
Count = Annotated[int, Field(gt=0, le=4096), BeforeValidator(_not_a_flag)]

RouteName = Literal[
    "gm_to_l1", "gm_to_ub", "l1_to_l0a", "l1_to_l0b", "l1_to_ub", "l0c_to_gm", "l0c_to_l1",
    "l0c_to_ub", "ub_to_gm", "ub_to_l1", "ub_to_ub",
]  # fmt: skip


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Buffers(Section):
    """Usable bytes in each buffer of one core."""

    l1: Size
    l0a: Size
    l0b: Size
    l0c: Size
    ub: Size
    bias_table: Size = Field(1024, description="Holds the bias of one cube instruction, if split")


class Scalar(Section):
    issue: Cycles = Field(description="Address arithmetic, flags and dispatch for one instruction")
    load: Cycles = Field(description="Reading one value from global memory")
    element: Cycles = Field(description="One element of a dtype that only the scalar unit has")
    ub_access: Cycles = Field(10, description="Reading one value from UB, or writing one")
    arithmetic: Cycles = Field(2, description="One operation on registers")
    fetch: Time = Field(description="A first jump to a piece of a kernel's code, for each core")
    cached_operators: Count = Field(8, description="Whose code the instruction caches hold")
    cold_fetch: Time = Field(0, description="Refilling them for any other operator, for each core")
    queue_depth: Count = Field(description="How many instructions issue may run ahead")


def _without_nulls(value: object) -> object:
    """A file takes an entry away from the chip that it extends by making it null."""
    if isinstance(value, dict):
        return {key: entry for key, entry in value.items() if entry is not None}
    return value


class Cube(Section):
    depth: Annotated[
        dict[str, Count],
        BeforeValidator(_without_nulls, json_schema_input_type=dict[str, Count | None]),
    ] = Field(description="K covered in a cycle by a 16x16 block, by dtype")
    scale_block: Count | None = Field(None, description="K that shares a scale in the MX formats")
    startup: Cycles = Field(description="Holds the cube once for each Mmad")
    latency: Cycles = Field(description="Until an Mmad lands; later ones overlap it")
    drain_overlap: Cycles = Field(description="How early an Mmad may refill a draining L0C")


class RepeatCosts(Section):
    """Cycles for one full-width repeat of each class of vector instruction, on 32-bit lanes."""

    basic: Cycles
    exp: Cycles
    div: Cycles
    cast: Cycles
    select: Cycles
    reduce: Cycles
    transpose: Cycles
    gather: Cycles
    sort: Cycles


# The conversions of the 910B's Cast.
_CASTS = {
    "float32": ("float16", "bfloat16", "int16", "int32", "int64"),
    "float16": ("float32", "int4", "int8", "uint8", "int16", "int32"),
    "bfloat16": ("float32", "int32"),
    "int4": ("float16",),
    "int8": ("float16",),
    "uint8": ("float16",),
    "int16": ("float16", "float32"),
    "int32": ("float16", "float32", "int16", "int64"),
    "int64": ("float32", "int32"),
}
IntegerWork = Literal["compare", "divide", "shift_by_tile", "argmax"]


class Vector(Section):
    width: Size = Field(ge=32)
    dtypes: tuple[str, ...] = Field(description="What it does arithmetic on")
    cast_dtypes: tuple[str, ...] = Field(description="What it only converts and moves")
    casts: dict[str, tuple[str, ...]] = Field(
        _CASTS, description="What one instruction makes of each dtype; of others, float32 and back"
    )
    lacks: tuple[IntegerWork, ...] = Field(
        get_args(IntegerWork), description="Integer work that falls to the scalar unit"
    )
    has_registers: bool = Field(
        False, description="Whether it computes in registers, and not from UB to UB"
    )
    startup: Cycles
    repeat: RepeatCosts
    padding: Cycles = Field(description="Added to a copied run that ends inside a block of UB")
    bank_conflict: Cycles = Field(description="Added to a repeat whose sources share banks")


class Route(Section):
    """A copy path inside one core, or between it and global memory (GM)."""

    width: Width
    setup: Cycles = Field(description="Holds the pipe once for each copy")
    latency: Cycles = Field(description="Until the data lands; later copies overlap it")
    burst: Cycles = Field(description="The least that one contiguous run of bytes holds the pipe")


class Ddr(Section):
    size: Size
    bandwidth: Bandwidth = Field(description="The datasheet peak")
    read_efficiency: Fraction
    write_efficiency: Fraction
    turnaround: float = Field(ge=0, le=8, description="Bus time lost to a write after a read")
    queueing: Share = Field(description="How much slower DDR and L2 serve with no queue")
    latency: Cycles = Field(description="Added to a read that misses the SRAM")
    core_width: Width = Field(description="The most that one core draws from DDR")
    burst: Cycles = Field(description="Added to each contiguous run of bytes that misses")
    bank_wait: Cycles = Field(0, description="Added to such a run again, times DDR's load")

    def busy_bytes(self, read: Amount, written: Amount) -> Amount:
        """What DDR could move at its peak in the time that these bytes take."""
        writes_after_reads = written * read / (read + written + 1e-9)
        streaming = read / self.read_efficiency + written / self.write_efficiency
        return streaming + writes_after_reads * self.turnaround


class Sram(Section):
    """The chip-wide SRAM, which is the L2 cache on real parts."""

    size: Size
    bandwidth: Bandwidth = Field(description="For reads, and as much again for writes")
    line: Size = Field(description="The largest request")
    sector: Size = Field(description="The smallest request")
    interleave: Size = Field(description="Rows a larger power of two apart crowd into few banks")
    bank_wait: Cycles = Field(description="For each line that queues at a crowded bank")
    realign: Cycles = Field(description="Added to a run of bytes that starts inside a 32 B block")
    reformat_width: Width = Field(description="ND to NZ conversion on the way to a core")
    reformat_latency: Cycles = Field(0, description="How much later it lands, for each row")
    shifted_width: Width = Field(description="The same for rows that start inside a 32 B block")

    @model_validator(mode="before")
    @classmethod
    def _without_retired_keys(cls, data: Any) -> Any:
        """Files of release 0.1.0 have two figures for effects that are now simulated."""
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if k not in ("cores_in_step", "conflict_free")}


class Launch(Section):
    """What the device spends around the instructions of a kernel."""

    cube: Time
    vector: Time
    mixed: Time
    per_cube_core: Time = Field(description="Starting one more cube core")
    per_vector_core: Time
    tiling: Time = Field(description="One more core fetching its tiling, if the kernel has to")
    gap: Time = Field(description="Between two tasks of a stream; in no kernel's duration")
    barrier: Time = Field(description="A barrier across all cores")
    handover: Cycles = Field(description="A flag between a cube core and its vector cores")


class AiCpu(Section):
    """The chip's own Arm cores, which run operators that have no kernel for the AI cores."""

    launch: Time = Field(125.0, description="Waking a core for a task, and reporting its end")
    bandwidth: Bandwidth = Field(4000.0, description="Of the tensors that a task reads and writes")


class HostCosts(Section):
    launch: Time
    call: Time = Field(description="Any other runtime call")
    synchronize: Time
    driver_alloc: Time
    pool_alloc: Time
    kernel_load: Time = Field(description="The first use of an operator on a device")
    memory_bandwidth: Bandwidth = Field(description="Staging pageable memory, and host work")


class HostLink(Section):
    bandwidth: Bandwidth = Field(description="In each direction")
    latency: Time
    h2d_engines: Count
    d2h_engines: Count
    shared_engines: bool = Field(False, description="Downloads queue on the upload engines")


class Limits(Section):
    streams: int = Field(gt=0)
    events: int = Field(gt=0)
    blocks: int = Field(gt=0)
    flag_ids: Count
    reserved_flag_ids: tuple[int, ...] = Field((6, 7), description="The system's own")
    core_flag_ids: Count = Field(11, description="Of flags between cores")


class Port(Section):
    """One chip's connection to the others at one distance."""

    bandwidth: Bandwidth = Field(description="The datasheet peak, in each direction")
    efficiency: Fraction
    latency: Time = Field(description="A handshake with one peer")
    flight: Time = Field(0.0, description="Added once to a round of handshakes, however many")


class Enclosure(Port):
    chips: Count
    mesh: bool = Field(False, description="Each peer has its own equal part of the bandwidth")


class Mover(Section):
    """A way to move the data of a collective. Each collective takes the quicker."""

    startup: Time
    peer_bandwidth: Bandwidth = Field(description="The most that one transfer to one peer moves")


class ClusterSpec(Section):
    module: Enclosure | None = Field(None, description="Dies in one package")
    server: Enclosure
    network: Port = Field(description="Between servers")
    direct: Mover = Field(description="Cores write straight to every peer")
    engines: Mover = Field(description="DMA engines, in rings that use all links at once")
    reduce_efficiency: Fraction = Field(description="Of an engine that adds as it writes")


class Chip(Section):
    name: str
    description: str = ""
    validation: str = Field("datasheet only", description="What the figures were checked against")
    clock: Frequency
    cores: Count = Field(description="Cube cores")
    vector_cores_per_core: int = Field(ge=0, le=8, description="0 where the two are coupled")
    buffers: Buffers
    scalar: Scalar
    cube: Cube
    vector: Vector
    routes: dict[RouteName, Route]
    ddr: Ddr
    sram: Sram
    launch: Launch
    host: HostCosts
    host_link: HostLink
    limits: Limits
    ai_cpu: AiCpu = Field(default_factory=lambda: AiCpu.model_validate({}))
    cluster: ClusterSpec | None = None

    @property
    def is_split(self) -> bool:
        return self.vector_cores_per_core > 0

    @property
    def vector_cores(self) -> int:
        return self.cores * max(self.vector_cores_per_core, 1)

    def peak_flops(self, dtype: str = "float16") -> float:
        """Cube operations a second."""
        return 2 * 16 * 16 * self.cube.depth[dtype] * self.cores * self.clock * 1e6

    @cached_property
    def fingerprint(self) -> str:
        """Equal for chips that behave alike."""
        return self.model_dump_json()
