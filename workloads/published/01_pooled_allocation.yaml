# Published: 50 ms → 5 ms. generic910's costs of allocating are set from these two figures.
description: 1000 allocations of 1 MiB, from the driver or from the pool
chip: generic910
params: {count: 1000, pooled: true}
steps:
  - repeat: count
    steps:
      - {malloc: block, size: 1 MiB, pooled: pooled}
      - free: block
variants:
  baseline: {pooled: false}
claims:
  - {metric: time, variant: baseline, equals: 50 ms, tolerance: 5%}
  - {metric: time, equals: 5 ms, tolerance: 5%}
