extends: ascend910b4
description: ascend910b4, calibrated
validation: fitted to 4 rows; time-weighted error 0.7% on 1 others
clock: 1800 MHz                  # measured
ddr:
  size: 24GiB                    # given
launch:
  vector: 0.895 us               # fitted
  tiling: 0.1177 us              # fitted
