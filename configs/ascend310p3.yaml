# The seven vector-only cores are left out: the vendor's kernels seldom use them.
extends: ascend910a
name: ascend310p3
description: Atlas 300I inference part, 8 coupled cores
validation: datasheet only
clock: 1060 MHz                  # documented
cores: 8                         # documented
routes:
  gm_to_l1: {width: 114 B/cycle}  # documented
  gm_to_ub: {width: 114 B/cycle}  # documented
  ub_to_gm: {width: 114 B/cycle}  # documented
  l0c_to_ub: {width: 512 B/cycle}  # documented
  ub_to_l1: {width: 256 B/cycle}  # documented
ddr:
  size: 24 GB                    # documented
  bandwidth: 204 GB/s            # documented
  core_width: 34 B/cycle         # assumed: twice the documented average, as on the 910B2
sram:
  size: 16 MiB                   # documented
  bandwidth: 967 GB/s            # assumed: every core at its documented width
  reformat_width: 114 B/cycle    # assumed
limits:
  streams: 1024                  # documented
  events: 1023                   # documented
cluster: null                    # documented: its chips talk only through the host
