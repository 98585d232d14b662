"""Text files as Chinese Excel and Notepad save them."""

import json
import random
from pathlib import Path

import pytest

from opbase.core.inputs import read_text
from opbase.core.shipped import shipped_folder

PROFILE = Path(__file__).parents[1] / "released" / "0.1.0" / "op_summary.csv"
ENCODINGS = ["gbk", "utf-16", "utf-16-be", "utf-8-sig"]


def save(name, text, encoding):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    Path(name).write_bytes((mark + text.replace("\n", "\r\n")).encode(encoding))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_kind_of_file_gives_the_same_result(opbase, encoding):
    config = json.loads((shipped_folder("workloads") / "models/qwen3-8b.json").read_text())
    config |= {"_name_or_path": "通义千问", "num_hidden_layers": 1}
    files = {
        "perf/w.yaml": "# 矩阵乘法\nname: 投影层\nchip: ../chip.yaml\n"
        "tensors: {a: {shape: [64, 64]}}\nsteps: [{op: relu, in: a, out: b}]\n",
        "chip.yaml": "extends: ascend910b4\nname: 我的芯片\ncores: 7\n",
        "profile.csv": "算子耗时统计\n" + PROFILE.read_text(),
        "config.json": json.dumps(config, ensure_ascii=False),
    }
    Path("perf").mkdir()

    def results(encoding):
        for name, text in files.items():
            save(name, text, encoding)
        opbase("check", "perf", "--baseline", f"{encoding}.json", "--update")
        save("baseline.json", Path(f"{encoding}.json").read_text("utf-8"), encoding)
        commands = [
            "check perf --baseline baseline.json",
            "replay profile.csv --chip chip.yaml",
            "model config.json --prompt 8 --decode 0",
        ]
        return [json.loads(opbase(*line.split(), "--json").stdout) for line in commands]

    plain = results("utf-8")
    assert plain[0]["workloads"][0]["name"] == "投影层 on 我的芯片"
    assert results(encoding) == plain


def test_utf8_is_never_taken_for_another_encoding(tmp_path):
    letters, chosen = "矩阵乘法测试解码阶段，。×µ→é😀 abc:#\n", random.Random(0)
    for _ in range(300):
        text = "name: " + "".join(chosen.choices(letters, k=chosen.randint(1, 12)))
        (tmp_path / "file").write_bytes(text.encode())
        assert read_text(tmp_path / "file") == text


def test_a_workload_in_another_encoding_cannot_slip_past_a_gate(opbase):
    Path("good.yaml").write_text("tensors: {a: {shape: [8]}}\nsteps: [{op: relu, in: a, out: b}]")
    Path("other_tool.yaml").write_bytes(b"title: caf\xe9")
    opbase("check", ".")
    Path("w.yaml").write_bytes(b"# caf\xe9\n" + Path("good.yaml").read_bytes())
    assert "save it as UTF-8" in opbase("check", ".", status=2).stderr
