extends: ascend910b2
name: ascend910b3
description: Atlas A2 part, 20 cube and 40 vector cores
validation: datasheet only, with the 910B2's fitted figures
cores: 20                        # documented
