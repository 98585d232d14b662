extends: vllm
description: vLLM with vllm-ascend and --enforce-eager, which launches each kernel from Python
graphs: none
step: 1000 us              # fitted
sequence: 30 us            # fitted
