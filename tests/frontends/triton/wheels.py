"""Other people's kernels: fetched as wheels, and imported without the rest of their packages."""

import ast
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl

from opbase.frontends.imports import provide
from tests.frontends.triton.interpreter import judging

CACHE = Path(sys.prefix) / "wheels"
_PLATFORMS = ("manylinux_2_24_x86_64", "manylinux_2_34_x86_64")


class Offline(Exception):
    pass


def fetch(name, version):
    """The folder with the wheel's Python files."""
    folder = CACHE / f"{name}-{version}"
    if folder.is_dir():
        return folder
    CACHE.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=CACHE) as work:
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--retries=1"]
        command += ["--python-version=3.11", *[f"--platform={each}" for each in _PLATFORMS]]
        done = subprocess.run([*command, "-d", work, f"{name}=={version}"], capture_output=True)
        if done.returncode:
            raise Offline(f"cannot fetch {name} {version}: {done.stderr.decode()[-200:]}")
        with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
            wheel.extractall(f"{work}/files", [n for n in wheel.namelist() if n.endswith(".py")])
        if not folder.is_dir():  # another process may have been faster
            Path(work, "files").rename(folder)
    return folder


class _Class(type):
    def __getattr__(cls, name):
        if not name.isupper():
            raise AttributeError(name)
        return name  # as a member of an enum


class _Absent(ModuleType):
    """A module that the kernels' files import and their kernels never use."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _VLLM.get(name) or (_Class(name, (), {}) if name[0].isupper() else MagicMock())


_VLLM = {
    "triton": triton,
    "tl": tl,
    "tldevice": import_module("triton.language.extra.libdevice"),
    "HAS_TRITON": True,
    "PAD_SLOT_ID": -1,
    "cdiv": triton.cdiv,
    "next_power_of_2": triton.next_power_of_2,
}


class _Finder(MetaPathFinder, Loader):
    """Packages are found but not run, since their `__init__` would load a whole engine."""

    def __init__(self, folder, absent):
        self.folder, self.absent = folder, absent
        self.packages = {path.name for path in folder.iterdir()} | {"vllm", *absent}

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in self.packages:
            return None
        if name.partition(".")[0] == "vllm" or name.startswith(self.absent):
            return ModuleSpec(name, self, is_package=True)
        if (folder := self.folder.joinpath(*name.split("."))).is_dir():
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(folder)]
            return spec
        return None

    def create_module(self, spec):
        return _Absent(spec.name)

    def exec_module(self, module):
        pass


@contextmanager
def importable(name, version, absent=()):
    """Gives the wheel's folder. Modules whose names start as in `absent` are stood in for."""
    provide("torch_npu", "opbase.frontends.torch.torch_npu", needs="torch")
    finder = _Finder(fetch(name, version), absent)
    sys.meta_path.insert(0, finder)
    try:
        yield finder.folder
    finally:
        sys.meta_path.remove(finder)
        for module in [m for m in sys.modules if m.partition(".")[0] in finder.packages]:
            del sys.modules[module]


def launched_kernels(folder, under):
    """The `@triton.jit` functions in a wheel's folder that no other one calls, as `file:name`."""
    kernels, called = set(), set()
    for path in (folder / under).rglob("*.py"):
        if "triton.jit" not in (text := path.read_text(encoding="utf-8")):
            continue
        for node in ast.parse(text).body:
            if any("triton.jit" in ast.unparse(x) for x in getattr(node, "decorator_list", ())):
                kernels.add((path.relative_to(folder / under).with_suffix(""), node.name))
                called |= {ast.unparse(x.func) for x in ast.walk(node) if isinstance(x, ast.Call)}
    return {f"{file}:{name}" for file, name in kernels if name not in called}


class Scenarios(list):
    """Functions that launch a package's kernels. Each runs once, however many tests ask."""

    def __init__(self, package):
        self._package, self._matched = package, {}

    def add(self, scenario=None, slack=1):
        if scenario is None:
            return partial(self.add, slack=slack)
        self.append(scenario)
        scenario.slack = slack
        return scenario

    def module(self, name):
        return import_module(f"{self._package}.{name}")

    def matched(self, scenario):
        """The kernels that it launched, all of which matched the interpreter."""
        if scenario not in self._matched:
            torch.manual_seed(0)
            with judging(scenario.slack) as kernels:
                scenario()
            files = [k.__module__.removeprefix(f"{self._package}.") for k in kernels]
            self._matched[scenario] = {
                f"{file.replace('.', '/')}:{kernel.__name__}"
                for file, kernel in zip(files, kernels, strict=True)
            }
        return self._matched[scenario]
