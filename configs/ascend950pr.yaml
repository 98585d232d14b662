# The 950PR_9579. What it does not list is the 910B2's, and so assumed. The fit is to a card of
# unknown bin.
extends: ascend910b2
name: ascend950pr
description: Ascend 950PR, 28 cube and 56 vector cores, with direct routes between them
validation: a kernel table, loosely
clock: 1650 MHz                  # documented
cores: 28                        # documented
buffers:
  l0c: 256 KiB                   # documented
  ub: 248 KiB                    # documented
  bias_table: 4 KiB              # documented
scalar:
  issue: 12 cycles               # fitted
  fetch: 0.002 us                # fitted
cube:
  depth: {float32: 1, int4: null, float8_e4m3fn: 32, float8_e5m2: 32, float4_e2m1fn: 64}  # documented
  scale_block: 32                # documented: the block of the MX formats
vector:
  dtypes: [float16, bfloat16, float32, int8, uint8, int16, uint16, int32, uint32, int64, bool]  # documented, but for int64, which measures as fast as its bytes move
  cast_dtypes: [int4, float8_e4m3fn, float8_e5m2, float4_e2m1fn, float8_e8m0fnu]  # assumed: the types that its cube and its profiler name
  has_registers: true            # documented
  lacks: []                      # assumed: its registers take integers of every width up to 32 bits
  startup: 4 cycles              # fitted
  padding: 2 cycles              # fitted by hand
  bank_conflict: 0 cycles        # documented: a group of banks serves two reads in a cycle
  repeat: {exp: 1 cycle, div: 1 cycle, select: 1 cycle, reduce: 1 cycle}  # fitted by hand
routes:
  gm_to_ub: {width: 100 B/cycle}  # documented
  ub_to_gm: {width: 100 B/cycle}  # documented
  l0c_to_gm: {width: 100 B/cycle}  # documented
  l1_to_l0b: {width: 256 B/cycle}  # documented
  l0c_to_ub: {width: 128 B/cycle, setup: 60 cycles, latency: 20 cycles, burst: 0 cycles}  # documented width; the rest assumed
  ub_to_l1: {width: 128 B/cycle, setup: 20 cycles, latency: 20 cycles, burst: 0 cycles}  # documented width; the rest assumed
  l1_to_ub: {width: 128 B/cycle, setup: 2 cycles, latency: 43 cycles, burst: 0 cycles}  # documented width; the rest assumed
ddr:
  size: 128 GiB                  # documented
  bandwidth: 1.6 TB/s            # documented; other bins have 1.4
  read_efficiency: 0.87          # fitted
  core_width: 100 B/cycle        # fitted: as wide as the route
sram:
  size: 128 MiB                  # documented
  realign: 0.3 cycles            # fitted by hand
launch:
  vector: 0.6 us                 # fitted by hand
  mixed: 2.5 us                  # fitted
  per_vector_core: 0.008 us      # fitted by hand
  tiling: 0.018 us               # fitted
  handover: 100 cycles           # fitted by hand
cluster:
  server:
    chips: 4                     # documented for the Atlas 350
    bandwidth: 159 GB/s          # documented: three links of 53
    latency: 1.5 us              # documented
  direct: {peer_bandwidth: 53 GB/s}  # assumed: all of one link
