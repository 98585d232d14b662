# docs/serving.md has the sources, and the command that fits the times.
description: vLLM with vllm-ascend, which replays decode steps as graphs
graphs: decode
call: 64 us                # fitted
collective: 538 us         # fitted
experts: 2710 us           # fitted
worker: 2512 us            # fitted
step: 0 us                 # fitted
sequence: 31 us            # fitted
reserved_memory: 3 GiB     # measured: torch_npu reports 60.97 GiB on a 64 GiB card
memory_utilization: 0.95   # assumed: the rest is left for graphs and HCCL
batch_tokens: 4096         # as in the measured runs
batch_sequences: 256       # assumed
page: 128                  # documented
