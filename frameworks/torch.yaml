description: Eager PyTorch with torch_npu, as `opbase exec` runs it
# The host's time to enqueue torch.add on a 910B2, from triton-lang/triton-ascend issue 1675.
call: 12.1 us              # measured
# The median over kernel time of 47 timed calls, from vllm-project/vllm-ascend pull request 9601.
triton_call: 70 us         # measured
graphs: none
