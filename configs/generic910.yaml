# The "Ascend 910" of the popular articles: a 910A's cores and DDR, a tiny SRAM and a slow host.
extends: ascend910a
name: generic910
description: The machine that articles about opbase describe
validation: host costs set from published figures
vector: {padding: 30 cycles}     # assumed
ddr: {read_efficiency: 0.88, write_efficiency: 0.93, turnaround: 0.8}  # assumed
launch: {cube: 1.5 us, vector: 1.5 us}  # assumed
sram:
  size: 512 KiB                  # documented by the articles
host:
  driver_alloc: 50 us            # fitted: 1000 driver allocations take 50 ms
  pool_alloc: 5 us               # fitted: 1000 pooled allocations take 5 ms
  memory_bandwidth: 0.68 GB/s    # fitted: 1 MB from pageable memory takes 2 ms
host_link:
  bandwidth: 2.08 GB/s           # fitted: 1 MB from pinned memory takes 0.5 ms
