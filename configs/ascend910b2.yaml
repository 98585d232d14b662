# Each figure is documented, measured, fitted or assumed. docs/chips.md has the sources.
# Fitted ones were rounded and adjusted by hand, so a refit does not reproduce them exactly.
name: ascend910b2
description: Atlas A2 training part, 24 cube and 48 vector cores
validation: kernel tables and a training profile
clock: 1800 MHz                  # documented
cores: 24                        # documented
vector_cores_per_core: 2         # documented
buffers:
  l1: 512 KiB                    # documented
  l0a: 64 KiB                    # documented
  l0b: 64 KiB                    # documented
  l0c: 128 KiB                   # documented
  ub: 192 KiB                    # documented
scalar:
  issue: 18 cycles               # fitted
  load: 30 cycles                # assumed
  element: 4 cycles              # assumed
  ub_access: 10 cycles           # assumed: Triton-Ascend's guide shows about 25 for a read, a compare and a write
  arithmetic: 2 cycles           # assumed
  fetch: 0.028 us                # fitted
  cached_operators: 7            # measured roughly: the profiles' miss rates rise after 5 to 10 kernels
  cold_fetch: 0.08 us            # fitted
  queue_depth: 32                # documented
cube:
  depth: {float16: 16, bfloat16: 16, int8: 32, int4: 64, float32: 4, hf32: 8}  # documented
  latency: 52 cycles             # measured
  drain_overlap: 1000 cycles     # assumed: about two Mmads, as with unit flags
  startup: 9 cycles              # measured
vector:
  width: 256 B                   # documented
  dtypes: [float16, float32, int16, uint16, int32, uint32, bool]  # documented
  cast_dtypes: [bfloat16, int4, int8, uint8, int64]  # documented
  startup: 24 cycles             # measured
  padding: 55 cycles             # fitted
  bank_conflict: 1 cycle         # measured
  repeat:
    basic: 1 cycle               # documented
    exp: 2 cycles                # documented
    div: 2 cycles                # documented
    cast: 1 cycle                # documented
    select: 2 cycles             # assumed
    reduce: 7 cycles             # documented
    transpose: 2.8 cycles        # fitted
    gather: 16 cycles            # assumed
    sort: 32 cycles              # assumed
routes:
  gm_to_l1: {width: 160 B/cycle, setup: 20 cycles, latency: 170 cycles, burst: 2 cycles}  # measured width and latency; burst fitted by hand to the matmul ladder
  gm_to_ub: {width: 110 B/cycle, setup: 20 cycles, latency: 210 cycles, burst: 1.8 cycles}  # documented width, measured latency, fitted burst
  ub_to_gm: {width: 86 B/cycle, setup: 20 cycles, latency: 180 cycles, burst: 1.7 cycles}  # documented width, measured latency, fitted burst
  l0c_to_gm: {width: 70 B/cycle, setup: 60 cycles, latency: 200 cycles, burst: 2 cycles}  # fitted width (its documented peak is 86), measured setup; the rest assumed
  l0c_to_l1: {width: 128 B/cycle, setup: 20 cycles, latency: 20 cycles, burst: 0 cycles}  # documented width; the rest assumed
  l1_to_l0a: {width: 256 B/cycle, setup: 2 cycles, latency: 43 cycles, burst: 0 cycles}  # documented width; the rest measured
  l1_to_l0b: {width: 128 B/cycle, setup: 2 cycles, latency: 43 cycles, burst: 0 cycles}  # documented width; the rest measured
  ub_to_ub: {width: 256 B/cycle, setup: 20 cycles, latency: 0 cycles, burst: 1 cycle}  # documented width; the rest assumed
ddr:
  size: 64 GiB                   # documented
  bandwidth: 1.6 TB/s            # documented
  read_efficiency: 0.93          # fitted
  turnaround: 1.11               # fitted
  queueing: 0.08                 # fitted
  write_efficiency: 0.92         # fitted
  latency: 125 cycles            # fitted
  burst: 0.8 cycles              # fitted
  bank_wait: 5.6 cycles          # fitted
  core_width: 51 B/cycle         # fitted
sram:
  size: 192 MiB                  # documented
  bandwidth: 7 TB/s              # fitted: sources give 5 to 5.2, and 7 for reads and writes together
  line: 512 B                    # documented
  sector: 128 B                  # documented
  interleave: 8 KiB              # fitted by hand: matmuls slow down from a pitch of 16 KiB
  bank_wait: 3.8 cycles          # fitted
  realign: 1.4 cycles            # fitted
  reformat_width: 97 B/cycle     # fitted
  reformat_latency: 2.3 cycles   # fitted
  shifted_width: 16 B/cycle      # measured
launch:
  cube: 0.9 us                   # fitted
  vector: 1 us                   # fitted by hand to the shortest kernels in the profiles
  mixed: 5.7 us                  # fitted
  per_cube_core: 0.035 us        # fitted
  per_vector_core: 0.012 us      # fitted
  gap: 2 us                      # fitted
  barrier: 1.2 us                # fitted
  handover: 470 cycles           # fitted
  tiling: 0.115 us               # fitted
ai_cpu:
  launch: 125 us                 # fitted: the median of the AI CPU rows of a 910C profile
  bandwidth: 4 GB/s              # assumed
host:
  launch: 6.4 us                 # fitted
  call: 1 us                     # assumed
  synchronize: 2 us              # assumed
  driver_alloc: 50 us            # assumed
  pool_alloc: 0.5 us             # assumed
  kernel_load: 20 us             # assumed
  memory_bandwidth: 20 GB/s      # measured
host_link:
  bandwidth: 26 GB/s             # measured
  latency: 5 us                  # assumed
  h2d_engines: 1                 # assumed
  d2h_engines: 1                 # assumed
limits:
  streams: 1984                  # documented
  events: 65536                  # documented
  blocks: 65535                  # documented
  flag_ids: 8                    # documented
cluster:
  server:
    chips: 8                     # documented
    mesh: true                   # documented
    bandwidth: 196 GB/s          # documented
    efficiency: 0.75             # assumed
    latency: 0.6 us              # assumed: as fitted on the 910C
  network:
    bandwidth: 25 GB/s           # documented
    efficiency: 0.85             # assumed
    latency: 5 us                # assumed
  direct: {startup: 2.6 us, peer_bandwidth: 28 GB/s}  # assumed: as fitted on the 910C
  engines: {startup: 60 us, peer_bandwidth: 70 GB/s}  # assumed: as fitted on the 910C
  reduce_efficiency: 0.83        # assumed: as fitted on the 910C
