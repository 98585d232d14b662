# The 950DT_9591.
extends: ascend950pr
name: ascend950dt
description: Ascend 950DT, 36 cube and 72 vector cores, with faster memory
validation: datasheet only, with the 950PR's figures
clock: 1800 MHz                  # documented
cores: 36                        # documented
ddr:
  size: 144 GiB                  # documented
  bandwidth: 4 TB/s              # documented
sram:
  bandwidth: 10.5 TB/s           # assumed: the same for each core as on the 910B2
