extends: ascend910b2
name: ascend910b1
description: Atlas A2 training part, 24 cube and 48 vector cores
validation: two optimisation ladders
clock: 1850 MHz                  # documented
