"""Prints each requirement of pyproject.toml at the lowest version that it allows."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["onnx"], *extras["dask"], *extras["test"]]:
    if not requirement.startswith("opbase["):
        print(requirement.replace(">=", "=="))
