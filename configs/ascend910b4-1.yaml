extends: ascend910b4
name: ascend910b4-1
description: Atlas A2 inference part, 20 cube and 40 vector cores at 1500 MHz, full memory
validation: datasheet only, with the 910B2's fitted figures
ddr:
  size: 64 GiB                   # documented: as its users report
  bandwidth: 1.6 TB/s            # documented: as its users report
sram:
  size: 168 MiB                  # documented
  bandwidth: 6.1 TB/s            # assumed: seven eighths of the 910B2's L2 has that share of its bandwidth
