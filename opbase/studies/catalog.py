"""Describes the registered operators, from their code and docstrings."""

import inspect
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from opbase.runtime.operators.operator import Operator

_BUILT_IN = "opbase.ops."
_PAGE_START = """\
# Operators

`opbase ops --markdown` writes this page from the registry, and `opbase ops NAME` prints one entry.

Launch an operator with `ob.ops.NAME(*inputs, out=, tiling=, stream=, **attributes)`, or with an
`op:` step of a [workload](workloads.md). In a signature, inputs come before the semicolon and
attributes after it, and brackets mark an optional input. Every tiling also takes `bypass`. The
keys are explained for [vector operators](vector.md#tiling), [matmuls](matmul.md) and
[attention](attention.md).
The dtypes are those that `opbase opcheck` tries, on chips that have them.
"""


class Entry(NamedTuple):
    name: str
    library: str
    inputs: list[str]
    attributes: list[str]
    dtypes: list[str]
    tiling: list[str]
    description: str

    @property
    def signature(self) -> str:
        parts = [", ".join(names) for names in (self.inputs, self.attributes)]
        return f"{self.name}({'; '.join(parts) if self.attributes else parts[0]})"

    @property
    def summary(self) -> str:
        return " ".join(self.description.split("\n\n")[0].split())


def catalog(operators: Iterable[type[Operator]]) -> list[Entry]:
    return sorted(map(_entry, operators), key=lambda entry: (entry.library, entry.name))


def _entry(operator: type[Operator]) -> Entry:
    module = operator.__module__
    attributes = inspect.signature(operator.init).parameters.values()
    return Entry(
        operator.name,
        module.split(".")[2] if module.startswith(_BUILT_IN) else "plugin",
        [*map(_input_text, operator.input_parameters())],
        [
            p.name if p.default is p.empty else f"{p.name}={p.default!r}"
            for p in attributes
            if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD) and p.name != "self"
        ],
        [dtype.label for dtype in operator.dtypes],
        # The keys do not depend on attributes, some of which may be required.
        list(operator.__new__(operator).tiling_defaults),
        inspect.cleandoc(operator.__doc__ or ""),
    )


def _input_text(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return f"*{parameter.name}"
    return parameter.name if parameter.default is parameter.empty else f"[{parameter.name}]"


def markdown(entries: Iterable[Entry]) -> str:
    libraries = {name: list(own) for name, own in groupby(entries, lambda entry: entry.library)}
    lines = [_PAGE_START, "| Library | Operators |", "|---|---|"]
    for library, own in libraries.items():
        lines.append(f"| {library} | {', '.join(f'[{e.name}](#{e.name})' for e in own)} |")
    for library, own in libraries.items():
        lines.append(f"\n## The {library} library")
        for entry in own:
            lines += [f"\n### {entry.name}\n", f"`{entry.signature}`\n", f"{entry.description}\n"]
            lines.append(f"- Dtypes: {', '.join(entry.dtypes)}")
            lines.append(f"- Tiling: {', '.join(f'`{key}`' for key in entry.tiling) or 'none'}")
    return "\n".join(lines) + "\n"
