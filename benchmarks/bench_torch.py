"""PyTorch on the npu, after imports. Limits are for a machine that does 1M timeouts a second."""

import gc
import resource
import subprocess
import sys
import time

import torch
import transformers
from transformers import BertForMaskedLM, Qwen3Config, Qwen3ForCausalLM
from yardstick import best_of, report, timeout_seconds

import opbase as ob
import opbase.torch

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8}
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
QWEN3_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}


def large_chip():
    return ob.load_chip("ascend910b2", {"ddr.size": "256 GiB"})


def qwen3(sizes, heads):
    """Built on the CPU first, as scripts do."""
    config = Qwen3Config(**QWEN3, **sizes, num_attention_heads=heads)
    return Qwen3ForCausalLM(config).to(torch.bfloat16).npu()


def eager_operators(scale):
    with ob.Device(values=False):
        x, w = (torch.randn(256, 256).half().npu() for _ in range(2))

        def job():
            for _ in range(1000):
                torch.relu(x @ w + x).mul_(2).float()
            torch.npu.synchronize()

        seconds = best_of(job)
    report("5,000 eager operators, timing only", seconds, round(scale, 2), "s")


def training_step(scale):
    with ob.Device(large_chip(), values=False):
        start = time.process_time()
        model = qwen3(QWEN3_8B, 32)
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = torch.randint(151936, (1, 4096)).npu()
        report("Building Qwen3-8B and moving it", time.process_time() - start, round(scale, 2), "s")

        def step():
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.npu.synchronize()

        for name in ("First", "Second"):
            seconds = best_of(step, 1)
            report(f"{name} AdamW step of Qwen3-8B, 4096 tokens", seconds, round(3 * scale, 2), "s")
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    report("The same, with PyTorch itself", megabytes, 1000, "MB")


def forward_pass(scale):
    with ob.Device(large_chip(), values=False), torch.no_grad():
        model, tokens = qwen3(QWEN3_32B, 64), torch.randint(151936, (1, 4096)).npu()
        seconds = best_of(lambda: (model(tokens), torch.npu.synchronize()), 4)
    report("Qwen3-32B forward, 4096 tokens, second pass", seconds, round(0.45 * scale, 2), "s")


def with_values(_):
    model = BertForMaskedLM(transformers.BertConfig()).eval()
    tokens = torch.randint(30522, (8, 128))
    with ob.Device(), torch.no_grad():
        on_cpu = best_of(lambda: model(tokens), 2)
        model, tokens = model.npu(), tokens.npu()
        ours = best_of(lambda: model(tokens).logits.cpu(), 2)
    report("BERT-base with values, 8 × 128 tokens, against the CPU", ours / on_cpu, 5, "×")


JOBS = {job.__name__: job for job in (eager_operators, training_step, forward_pass, with_values)}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        gc.collect()  # what the imports have left
        JOBS[name](timeout_seconds() * 1e6)
    for name in () if sys.argv[1:] else JOBS:  # each in a process of its own, for its peak memory
        subprocess.run([sys.executable, __file__, name], check=True)
