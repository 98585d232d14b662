"""A BERT-base and a ResNet-50 training step in PyTorch, beside real profiles of the same work.

    python benchmarks/training_steps.py FOLDER

FOLDER holds bert-910a.csv and resnet50-910a.csv. The sizes here are those in their shapes.
"""

import re
import sys
from collections import Counter
from pathlib import Path

import pandas as pd
import torch
import transformers

import opbase as ob
import opbase.torch

# The first that matches a kernel's name, in either spelling, counts.
KINDS = {
    "attention": r"BatchMatMul|^Softmax$|SoftmaxGradExt|Confusion|attention|^softmax",
    "matmul and convolution": r"MatMul|Conv2D|DbnDw|matmul|conv|linear",
    "norms": r"LayerNorm|BNTraining|(layer|batch)_norm",
    "optimizer": r"Lamb|Momentum|FusedMulAddN|SquareSum|Sqrt|ClipBy|^RealDiv|adam|sgd",
    "drawing dropout's masks": r"GenMask|dropout_gen_mask",
    "applying them": r"DoMask|dropout_do_mask",
    "casts and copies": r"TransData|Cast|cast|copy|transpose",
    "activations and additions": r"(?i)gelu|relu|^add",
    "other": r"",
}


def bert():
    """128 sequences of 128 tokens, of which 20 each are predicted. Weights stay in float32."""
    model = transformers.BertForPreTraining(transformers.BertConfig(vocab_size=21128)).npu()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens, labels = torch.randint(21128, (128, 128)).npu(), torch.randint(21128, (2560,)).npu()
    masked, is_next = torch.randperm(128 * 128)[:2560].npu(), torch.randint(2, (128,)).npu()

    def loss():
        hidden, pooled = model.bert(tokens).to_tuple()[:2]
        words, order = model.cls(hidden.flatten(0, 1).index_select(0, masked), pooled)
        return sum(map(torch.nn.functional.cross_entropy, (words, order), (labels, is_next)))

    return loss, optimizer


def resnet50():
    """32 images of 224 × 224, in 100 classes."""
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=100))
    optimizer = torch.optim.SGD(model.npu().parameters(), 0.1, 0.9, weight_decay=1e-4, fused=True)
    images, labels = torch.empty(32, 3, 224, 224).npu(), torch.randint(100, (32,)).npu()
    return lambda: model(images, labels=labels).loss, optimizer


def simulated(build):
    """The kernels of the second step, on the profiles' chip: 30 cores at 900 MHz."""
    chip = ob.load_chip("ascend910a", {"cores": 30, "clock": "900 MHz"})
    with ob.Device(chip, values=False) as device:
        loss, optimizer = build()
        for _ in range(2):
            torch.npu.synchronize()
            first = len(device.trace.kernels)
            with torch.autocast("npu", torch.float16):
                value = loss()
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert not opbase.torch.host_fallbacks(), opbase.torch.host_fallbacks()
    return [(kernel.name, kernel.duration_us) for kernel in device.trace.kernels[first:]]


def by_kind(kernels):
    times = Counter()
    for name, duration_us in kernels:
        times[next(k for k, names in KINDS.items() if re.search(names, name))] += duration_us / 1000
    return {
        **{kind: times[kind] for kind in KINDS},
        "total": times.total(),
        "kernels": len(kernels),
    }


if __name__ == "__main__":
    for build in (bert, resnet50):
        profile = pd.read_csv(Path(sys.argv[1], f"{build.__name__}-910a.csv"))
        real = [*zip(profile["Type"], profile["Duration(us)"], strict=True)]
        table = pd.DataFrame({"profile": by_kind(real), "simulated": by_kind(simulated(build))})
        print(f"{build.__name__}, ms\n{table.round(1)}\n")
