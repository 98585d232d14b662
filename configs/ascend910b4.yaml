extends: ascend910b3
name: ascend910b4
description: Atlas A2 inference part, 20 cube and 40 vector cores, half the memory
validation: a training profile
clock: 1500 MHz                  # documented; one profiled card ran at 1650, which calibrate finds
ddr:
  size: 32 GiB                   # documented
  bandwidth: 0.8 TB/s            # documented
  latency: 104 cycles            # assumed: as long as the 910B2's, at this clock
  burst: 0.67 cycles             # assumed: likewise
  bank_wait: 4.7 cycles          # assumed: likewise
sram:
  size: 96 MiB                   # documented
  bandwidth: 3.5 TB/s            # assumed: half the L2 has half the bandwidth
