name: ascend910b2
description: Atlas A2 training part, 24 cube and 48 vector cores
validation: kernel tables and a training profile
clock: 1800 MHz
cores: 24
vector_cores_per_core: 2
buffers: {l1: 524288, l0a: 65536, l0b: 65536, l0c: 131072, ub: 196608}
scalar: {issue: 20 cycles, load: 30 cycles, element: 4 cycles, fetch: 0.024 us, queue_depth: 32}
cube:
  depth: {float16: 16, bfloat16: 16, int8: 32, float32: 4, hf32: 8}
  startup: 9 cycles
  latency: 52 cycles
  drain_overlap: 1000 cycles
vector:
  width: 256
  dtypes: [float16, float32, int32, uint32, bool]
  cast_dtypes: [bfloat16, int8, uint8, int64]
  startup: 24 cycles
  repeat: {basic: 1 cycles, exp: 2 cycles, div: 2 cycles, cast: 1 cycles, select: 2 cycles, reduce: 7
      cycles, transpose: 2.8 cycles, gather: 16 cycles, sort: 32 cycles}
  padding: 55 cycles
  bank_conflict: 1 cycles
routes:
  gm_to_l1: {width: 160 B/cycle, setup: 20 cycles, latency: 700 cycles, burst: 2 cycles}
  gm_to_ub: {width: 110 B/cycle, setup: 20 cycles, latency: 210 cycles, burst: 1.8 cycles}
  ub_to_gm: {width: 86 B/cycle, setup: 20 cycles, latency: 180 cycles, burst: 1.7 cycles}
  l0c_to_gm: {width: 86 B/cycle, setup: 60 cycles, latency: 200 cycles, burst: 2 cycles}
  l0c_to_l1: {width: 128 B/cycle, setup: 20 cycles, latency: 20 cycles, burst: 0 cycles}
  l1_to_l0a: {width: 256 B/cycle, setup: 2 cycles, latency: 43 cycles, burst: 0 cycles}
  l1_to_l0b: {width: 128 B/cycle, setup: 2 cycles, latency: 43 cycles, burst: 0 cycles}
  ub_to_ub: {width: 256 B/cycle, setup: 20 cycles, latency: 0 cycles, burst: 1 cycles}
ddr: {size: 68719476736, bandwidth: 1600 GB/s, read_efficiency: 0.91, write_efficiency: 0.95, turnaround: 1.1,
  queueing: 0.26, latency: 145 cycles, core_width: 57 B/cycle, burst: 1.5 cycles}
sram: {size: 201326592, bandwidth: 7000 GB/s, line: 512, sector: 128, interleave: 8192, bank_wait: 4 cycles,
  realign: 1.4 cycles, cores_in_step: 1.95, conflict_free: 0.8, reformat_width: 98 B/cycle, shifted_width: 16
    B/cycle}
launch: {cube: 0.64 us, vector: 1 us, mixed: 6.1 us, per_cube_core: 0.052 us, per_vector_core: 0.018 us,
  tiling: 0.115 us, gap: 1.9 us, barrier: 1.2 us, handover: 579 cycles}
host: {launch: 6.9 us, call: 1 us, synchronize: 2 us, driver_alloc: 50 us, pool_alloc: 0.5 us, kernel_load: 20
    us, memory_bandwidth: 20 GB/s}
host_link: {bandwidth: 26 GB/s, latency: 5 us, h2d_engines: 1, d2h_engines: 1, shared_engines: false}
limits: {streams: 1984, events: 65536, blocks: 65535, flag_ids: 8}
cluster:
  module: null
  server: {bandwidth: 196 GB/s, efficiency: 0.75, latency: 0.6 us, chips: 8, mesh: true}
  network: {bandwidth: 25 GB/s, efficiency: 0.85, latency: 5 us}
  direct: {startup: 2.6 us, peer_bandwidth: 28 GB/s}
  engines: {startup: 60 us, peer_bandwidth: 70 GB/s}
  reduce_efficiency: 0.83
