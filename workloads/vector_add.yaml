# One addition for every six bytes moved: memory sets the time, and the vector cores mostly wait.
description: The sum of two vectors
chip: ascend910b2
params: {n: 2**22, dtype: float16}
tensors:
  x: {shape: [n], dtype: dtype, init: normal}
  y: {shape: [n], dtype: dtype, init: normal}
steps:
  - {op: add, in: [x, y], out: z}
outputs: [z]
claims:
  - {metric: device_time, max: 30 us}
  - {metric: memory, equals: 3 * 2 * n, tolerance: 1%}
