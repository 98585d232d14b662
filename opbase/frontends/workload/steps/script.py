"""The step that runs a Python script."""

import sys
from contextlib import redirect_stdout

from pydantic import Field

from opbase.core.frameworks import load_framework
from opbase.frontends.plugins import allowed_scripts
from opbase.frontends.workload.fields import Formula
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import Step
from opbase.runtime.device import current_device


class ScriptStep(Step):
    """Runs a script as `opbase exec` does, if the command line allows it with --script."""

    key = "script"
    script: str = Field(description="A Python file, relative to the workload")
    args: list[str | int | float] = Field([], description="A param's name gives its value")
    engine: str = Field("torch", description="The host's cost for each eager call")
    assume_zeros: Formula = Field(False, description="When only timing, unknown values read as 0")

    def run(self, scope: Scope) -> None:
        from opbase.frontends.scripts import run_script

        def value(word: str | float) -> str:
            return str(scope.params.get(str(word), word))

        folder = scope.document.path.parent
        path = folder / value(self.script)
        if path.resolve() not in allowed_scripts():
            remedy = f"if you trust it, add --script {path}"
            raise scope.error("script", f"only the command line lets code run; {remedy}")
        if current_device().cluster is not None:
            raise scope.error("script", "a script has one chip, so leave `ranks` out")
        engine = load_framework(value(self.engine), folder=folder)
        assume_zeros = scope.flag(self.assume_zeros, "assume_zeros")
        with redirect_stdout(sys.stderr):
            run_script(path, [*map(value, self.args)], engine, assume_zeros)
