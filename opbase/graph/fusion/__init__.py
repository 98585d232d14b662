"""Fusion: passes that replace groups of launches by one kernel."""

from opbase.graph.fusion.attention import fuse_attention
from opbase.graph.fusion.dataflow import Dataflow
from opbase.graph.fusion.elementwise import fuse_elementwise
from opbase.graph.fusion.epilogue import absorb_into_matmuls, fuse_epilogues
from opbase.graph.fusion.norm import fuse_add_norm
from opbase.graph.fusion.qkv import fuse_qkv
from opbase.graph.fusion.reduce import fuse_reductions
from opbase.graph.options import Optimizations


def fuse(flow: Dataflow, options: Optimizations) -> None:
    """The specific patterns go first, so that the general ones do not take their parts."""
    passes = (
        (options.fuse_attention, fuse_attention),
        (options.fuse_epilogue, absorb_into_matmuls),
        (options.fuse_qkv, fuse_qkv),
        (options.fuse_norm, fuse_add_norm),
        (options.fuse_reduce, fuse_reductions),
        (options.fuse_epilogue, fuse_epilogues),
        (options.fuse_elementwise, fuse_elementwise),
    )
    for is_on, run in passes:
        if options.fuse and is_on:
            run(flow)
