# Each figure is documented, measured, fitted or assumed. docs/chips.md has the sources.
# Assumed figures are rounded from the 910B2's. The fit is to profiles of a part with 30 cores at
# 900 MHz, with its efficiencies kept below 1.
name: ascend910a
description: First-generation training part, 32 coupled cores
validation: two training profiles, loosely
clock: 1000 MHz                  # documented
cores: 32                        # documented
vector_cores_per_core: 0         # documented
buffers:
  l1: 1024 KiB                   # documented
  l0a: 64 KiB                    # documented
  l0b: 64 KiB                    # documented
  l0c: 256 KiB                   # documented
  ub: 256 KiB                    # documented
scalar:
  issue: 20 cycles               # assumed
  load: 30 cycles                # assumed
  element: 4 cycles              # assumed
  fetch: 0.005 us                # assumed
  queue_depth: 32                # documented
cube:
  depth: {float16: 16, int8: 32}  # documented
  latency: 52 cycles             # assumed
  drain_overlap: 0 cycles        # assumed
  startup: 9 cycles              # assumed
vector:
  width: 256 B                   # documented
  dtypes: [float16, float32, int32, uint32, bool]  # documented
  cast_dtypes: [int8, uint8, int64]  # documented
  startup: 28 cycles             # fitted
  padding: 21 cycles             # fitted
  bank_conflict: 1 cycle         # assumed
  repeat:
    basic: 1 cycle               # documented
    exp: 2 cycles                # documented
    div: 2 cycles                # documented
    cast: 1 cycle                # documented
    select: 2 cycles             # assumed
    reduce: 7 cycles             # documented
    transpose: 4 cycles          # assumed
    gather: 16 cycles            # assumed
    sort: 32 cycles              # assumed
routes:
  gm_to_l1: {width: 110 B/cycle, setup: 20 cycles, latency: 200 cycles, burst: 2 cycles}  # documented width; the rest assumed
  gm_to_ub: {width: 110 B/cycle, setup: 20 cycles, latency: 200 cycles, burst: 2 cycles}  # documented width; the rest assumed
  ub_to_gm: {width: 64 B/cycle, setup: 20 cycles, latency: 200 cycles, burst: 2 cycles}  # documented width; the rest assumed
  l1_to_l0a: {width: 512 B/cycle, setup: 2 cycles, latency: 20 cycles, burst: 0 cycles}  # documented width; the rest assumed
  l1_to_l0b: {width: 256 B/cycle, setup: 2 cycles, latency: 20 cycles, burst: 0 cycles}  # documented width; the rest assumed
  l1_to_ub: {width: 128 B/cycle, setup: 2 cycles, latency: 20 cycles, burst: 0 cycles}  # documented width; the rest assumed
  l0c_to_ub: {width: 256 B/cycle, setup: 20 cycles, latency: 0 cycles, burst: 0 cycles}  # documented width; the rest assumed
  ub_to_l1: {width: 128 B/cycle, setup: 20 cycles, latency: 20 cycles, burst: 0 cycles}  # documented width; the rest assumed
  ub_to_ub: {width: 256 B/cycle, setup: 20 cycles, latency: 0 cycles, burst: 1 cycle}  # assumed
ddr:
  size: 32 GiB                   # assumed
  bandwidth: 1.2 TB/s            # assumed
  read_efficiency: 0.97          # fitted
  turnaround: 0.1                # fitted to the elementwise rows
  queueing: 0.2                  # fitted to the elementwise rows
  write_efficiency: 0.97         # fitted
  latency: 250 cycles            # assumed
  burst: 1.5 cycles              # assumed
  core_width: 73 B/cycle         # fitted
sram:
  size: 32 MiB                   # documented
  bandwidth: 3.5 TB/s            # assumed
  line: 512 B                    # documented
  sector: 128 B                  # documented
  interleave: 8 KiB              # assumed
  bank_wait: 4 cycles            # assumed
  realign: 2 cycles              # assumed
  reformat_width: 110 B/cycle    # assumed
  shifted_width: 16 B/cycle      # assumed
launch:
  cube: 2.1 us                   # fitted
  vector: 0.9 us                 # fitted
  mixed: 4 us                    # assumed
  per_cube_core: 0.05 us         # assumed
  per_vector_core: 0.05 us       # assumed
  gap: 1 us                      # assumed
  tiling: 0.07 us                # fitted
  barrier: 1.5 us                # assumed
  handover: 200 cycles           # assumed
host:
  launch: 5 us                   # assumed
  call: 1 us                     # assumed
  synchronize: 2 us              # assumed
  driver_alloc: 50 us            # assumed
  pool_alloc: 0.5 us             # assumed
  kernel_load: 20 us             # assumed
  memory_bandwidth: 20 GB/s      # assumed
host_link:
  bandwidth: 26 GB/s             # assumed
  latency: 5 us                  # assumed
  h2d_engines: 1                 # assumed
  d2h_engines: 1                 # assumed
limits:
  streams: 2048                  # documented
  events: 65535                  # documented
  blocks: 65535                  # documented
  flag_ids: 4                    # documented
cluster:
  server:
    chips: 4                     # documented: the chips that HCCS joins
    mesh: true                   # documented
    bandwidth: 90 GB/s           # documented: three links of 240 Gb/s
    efficiency: 0.75             # assumed
    latency: 0.6 us              # assumed
  network:
    bandwidth: 12.5 GB/s         # assumed
    efficiency: 0.85             # assumed
    latency: 5 us                # assumed
  direct: {startup: 2.6 us, peer_bandwidth: 28 GB/s}  # assumed
  engines: {startup: 60 us, peer_bandwidth: 70 GB/s}  # assumed
  reduce_efficiency: 0.83        # assumed
