"""Tensors with dynamic dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from opbase.core.dtypes import Format
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.core.region import Region
from opbase.runtime.arguments import as_shape
from opbase.runtime.caller import call_site
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.descriptions import TensorDesc
from opbase.runtime.memory.tensor import Tensor


class DynamicTensor(Tensor):
    """It takes the shape of each launch or upload that writes it, or the one given to `bind`.

    It holds memory for its largest shape. With no upper end it moves when it outgrows its memory.
    """

    __slots__ = ("_desc", "_is_bound")

    def __init__(self, buffer: Buffer, desc: TensorDesc) -> None:
        super().__init__(buffer, Layout.dense(desc.largest, desc.dtype, desc.format))
        self._desc, self._is_bound = desc, False

    @property
    def desc(self) -> TensorDesc:
        return self._desc

    @property
    def shape(self) -> Shape:
        return self.layout.shape if self._is_bound else self._desc.shape

    def bind(self, shape: Sequence[int]) -> Self:
        """Gives the dynamic dimensions sizes. Launches that were already made keep theirs."""
        layout, old = self._desc.layout(as_shape(shape)), self.buffer
        if layout.nbytes > old.size:
            old.check_usable(old.device, "bind", call_site())
            grown = Buffer(old.device, layout.nbytes, old.placement, call_site())
            with old.device.lock:
                old.device.memory.place(grown)
            self.buffer = grown
        self.layout, self.region, self._is_bound = layout, Region(0, layout), True
        self._tell_graph(binds=True)
        return self

    def fixed(self) -> Tensor:
        if not self._is_bound:
            raise invalid_tensor(
                f"{self} from {self.buffer.source} has no sizes yet for its dynamic dimensions; "
                "call its bind(shape), upload an array to it, or make it an operator's output"
            )
        self._tell_graph(binds=False)
        return Tensor(self.buffer, self.layout)

    def strided(
        self, shape: Shape, strides: Shape, start: int = 0, format: Format = Format.ND
    ) -> Tensor:
        return self.fixed().strided(shape, strides, start, format)

    def _tell_graph(self, binds: bool) -> None:
        if observer := self.device.memory.observer:
            observer.on_dynamic_shape(self, binds)
