"""What only a kernel's source text shows. They are rare questions, and "no" without that text."""

import ast
from collections.abc import Iterable
from functools import lru_cache
from linecache import getlines
from types import CodeType

from opbase.core.source import Source


def has_else(loop: Source) -> bool:
    """Bytecode does not tell the `else` of a loop without `break` from the code that follows."""
    return any(
        isinstance(node, ast.For) and node.orelse and node.iter.lineno == loop.line
        for node in _nodes(loop.file)
    )


def drops_comprehension(place: Source, kernel: CodeType) -> bool:
    """Whether a list comprehension there is a whole statement, or the whole of the kernel."""
    for node in _nodes(place.file):
        dropped = node.value if isinstance(node, ast.Expr) else None
        if isinstance(node, ast.Lambda) and kernel.co_name == "<lambda>":
            dropped = node.body if node.lineno == kernel.co_firstlineno else None
        if isinstance(dropped, ast.ListComp) and any(
            each.iter.lineno == place.line or dropped.lineno == place.line
            for each in dropped.generators
        ):
            return True
    return False


def assigns_parameter(place: Source, name: str) -> bool:
    """Whether that line binds the name, which is a parameter of a function around it."""
    return any(
        isinstance(node, ast.Name)
        and (node.id, node.lineno, type(node.ctx)) == (name, place.line, ast.Store)
        for function in _nodes(place.file)
        if isinstance(function, ast.FunctionDef) and name in [x.arg for x in function.args.args]
        for node in ast.walk(function)
    )


def _nodes(file: str) -> Iterable[ast.AST]:
    return _parsed("".join(getlines(file)))


@lru_cache(maxsize=8)
def _parsed(text: str) -> list[ast.AST]:
    try:
        return [*ast.walk(ast.parse(text))]
    except SyntaxError:  # the file has changed since it was run
        return []
