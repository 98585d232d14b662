name: ascend910a
description: First-generation training part, 32 coupled cores
validation: datasheet only
clock: 1000 MHz
cores: 32
vector_cores_per_core: 0
buffers: {l1: 1048576, l0a: 65536, l0b: 65536, l0c: 262144, ub: 262144}
scalar: {issue: 20 cycles, load: 30 cycles, element: 4 cycles, fetch: 0.005 us, queue_depth: 32}
cube:
  depth: {float16: 16, int8: 32}
  startup: 9 cycles
  latency: 52 cycles
  drain_overlap: 0 cycles
vector:
  width: 256
  dtypes: [float16, float32, int32, uint32, bool]
  cast_dtypes: [int8, uint8, int64]
  startup: 24 cycles
  repeat: {basic: 1 cycles, exp: 2 cycles, div: 2 cycles, cast: 1 cycles, select: 2 cycles, reduce: 7
      cycles, transpose: 4 cycles, gather: 16 cycles, sort: 32 cycles}
  padding: 30 cycles
  bank_conflict: 1 cycles
routes:
  gm_to_l1: {width: 110 B/cycle, setup: 20 cycles, latency: 200 cycles, burst: 2 cycles}
  gm_to_ub: {width: 110 B/cycle, setup: 20 cycles, latency: 200 cycles, burst: 2 cycles}
  ub_to_gm: {width: 64 B/cycle, setup: 20 cycles, latency: 200 cycles, burst: 2 cycles}
  l1_to_l0a: {width: 512 B/cycle, setup: 2 cycles, latency: 20 cycles, burst: 0 cycles}
  l1_to_l0b: {width: 256 B/cycle, setup: 2 cycles, latency: 20 cycles, burst: 0 cycles}
  l1_to_ub: {width: 128 B/cycle, setup: 2 cycles, latency: 20 cycles, burst: 0 cycles}
  l0c_to_ub: {width: 256 B/cycle, setup: 20 cycles, latency: 0 cycles, burst: 0 cycles}
  ub_to_l1: {width: 128 B/cycle, setup: 20 cycles, latency: 20 cycles, burst: 0 cycles}
  ub_to_ub: {width: 256 B/cycle, setup: 20 cycles, latency: 0 cycles, burst: 1 cycles}
ddr: {size: 34359738368, bandwidth: 1200 GB/s, read_efficiency: 0.88, write_efficiency: 0.93, turnaround: 0.8,
  queueing: 0.25, latency: 250 cycles, core_width: 64 B/cycle, burst: 1.5 cycles}
sram: {size: 33554432, bandwidth: 3500 GB/s, line: 512, sector: 128, interleave: 8192, bank_wait: 4 cycles,
  realign: 2 cycles, cores_in_step: 4.0, conflict_free: 0.75, reformat_width: 110 B/cycle, shifted_width: 16
    B/cycle}
launch: {cube: 1.5 us, vector: 1.5 us, mixed: 4 us, per_cube_core: 0.05 us, per_vector_core: 0.05 us,
  tiling: 0.1 us, gap: 1 us, barrier: 1.5 us, handover: 200 cycles}
host: {launch: 5 us, call: 1 us, synchronize: 2 us, driver_alloc: 50 us, pool_alloc: 0.5 us, kernel_load: 20
    us, memory_bandwidth: 20 GB/s}
host_link: {bandwidth: 26 GB/s, latency: 5 us, h2d_engines: 1, d2h_engines: 1, shared_engines: false}
limits: {streams: 2048, events: 65535, blocks: 65535, flag_ids: 4}
cluster:
  module: null
  server: {bandwidth: 90 GB/s, efficiency: 0.75, latency: 0.6 us, chips: 4, mesh: true}
  network: {bandwidth: 12.5 GB/s, efficiency: 0.85, latency: 5 us}
  direct: {startup: 2.6 us, peer_bandwidth: 28 GB/s}
  engines: {startup: 60 us, peer_bandwidth: 70 GB/s}
  reduce_efficiency: 0.83
