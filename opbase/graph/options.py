"""The switches of graph mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from opbase.core.errors import OpbaseError, unknown


class Optimizations(NamedTuple):
    fuse: bool = True  # off turns off all six kinds of fusion
    fuse_elementwise: bool = True
    fuse_reduce: bool = True
    fuse_epilogue: bool = True
    fuse_norm: bool = True
    fuse_qkv: bool = True
    fuse_attention: bool = True
    merge: bool = True
    streams: bool = True
    plan_memory: bool = True

    @classmethod
    def checked(cls, switches: Mapping[str, object]) -> Optimizations:
        for name, value in switches.items():
            if name not in cls._fields:
                raise OpbaseError(unknown("optimization", name, cls._fields))
            if value not in (True, False):
                raise OpbaseError(f"the optimization {name} is true or false, not {value!r}")
        return cls(**{name: bool(value) for name, value in switches.items()})
