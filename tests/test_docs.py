"""Runs every example in the README and the manual, each page in a folder of its own."""

import multiprocessing
import re
import runpy
import shlex
from importlib.util import find_spec
from multiprocessing.connection import wait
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
import gc as _gc, os as _os, pathlib as _pathlib, runpy as _runpy, sys as _sys

_gc.freeze()
_os.chdir(_pathlib.Path(__file__).parent)
_sys.path.insert(0, _os.getcwd())
for _stream in (1, 2):
    _os.dup2(_os.open(_log, _os.O_WRONLY | _os.O_APPEND | _os.O_CREAT), _stream)

def _save(name, text):
    _pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    _pathlib.Path(name).write_text(text, encoding="utf-8")

def _run(words):
    _test.send(words)
    assert _test.recv() == 0, f"{' '.join(words)} failed"
"""
COMMAND = """
_sys.argv = _words
_runpy.run_module("opbase", run_name="__main__", alter_sys=True)
"""
# Each page and each command is a new process, forked from one that has only loaded these. It has
# made no call of ours and registered no operator.
PRELOADED = [
    "pytest", "charset_normalizer", "jinja2", "matplotlib.backends.backend_agg",
    "matplotlib.figure", "ml_dtypes", "numpy.random", "pandas", "rich.table", "scipy.special",
    "opbase.cli.main", "opbase.core.chips", "opbase.runtime.device",
]  # fmt: skip


def started(script, code, **variables):
    script.write_text(PRELUDE + code, encoding="utf-8")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=runpy.run_path, args=(str(script), variables, "__main__"))
    process.start()
    return process


def run_page(code, folder):
    """Gives its exit status and its output. A page asks the test to start each of its commands."""
    log, (near, far) = folder.with_suffix(".log"), multiprocessing.Pipe()
    page = started(folder / "examples_of_the_page.py", code, _log=log, _test=far)
    while near in wait([near, page.sentinel]):
        command = started(folder / "command_of_the_page.py", COMMAND, _log=log, _words=near.recv())
        command.join()
        near.send(command.exitcode)
    page.join()
    return page.exitcode, log.read_text(encoding="utf-8", errors="replace")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    if (package := NEEDS.get(page.name)) and not find_spec(package):
        pytest.skip(f"needs the {package} extra")
    status, output = run_page(script_of(page), tmp_path)
    assert status == 0, output[-4000:]


def test_a_command_that_fails_fails_its_page(tmp_path):
    status, output = run_page("_run(['opbase', 'chips', 'no-such-chip'])", tmp_path)
    assert status == 1 and "unknown chip" in output


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them: lower case, without punctuation, and numbered if they repeat."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{n}" if n else name for name in names for n in range(names.count(name))}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not exists(link)] == []
