extends: vllm
description: vLLM with vllm-ascend and --enforce-eager, which launches each kernel from Python
graphs: none
