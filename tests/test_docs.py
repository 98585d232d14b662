"""Runs every example in the README and the manual, each page in a folder of its own."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NEEDS = {"pytorch.md": "torch", "triton.md": "triton"}
FILE_NAME = re.compile(r"# ([\w./-]+\.(?:yaml|py))\b")


def can_run(words, page):
    """The READMEs' scripts need the large extras, and are the same in both."""
    if page.stem.startswith("README") and words[-1:] and words[-1].endswith(".py"):
        return page.name == "README.md" and find_spec("torch") and find_spec("triton")
    return words[:1] == ["opbase"]


def script_of(page):
    """The page as one Python program. A block that starts with `# NAME` is saved as that file."""
    lines = []
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if named := FILE_NAME.match(code):
            lines.append(f"_save({named[1]!r}, {code!r})")
        if language == "python":
            lines.append(code)
        elif language == "sh":
            commands = [
                shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()
            ]
            lines += [f"_run({words!r})" for words in commands if can_run(words, page)]
    return "\n".join(lines)


PRELUDE = """
import pathlib as _pathlib, subprocess as _subprocess, sys as _sys

def _save(name, text):
    _pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    _pathlib.Path(name).write_text(text, encoding="utf-8")

def _run(words):
    _subprocess.run([_sys.executable, "-m", *words], check=True)
"""


@pytest.mark.parametrize(
    "page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    if (package := NEEDS.get(page.name)) and not find_spec(package):
        pytest.skip(f"needs the {package} extra")
    script = tmp_path / "examples_of_the_page.py"
    script.write_text(PRELUDE + script_of(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
