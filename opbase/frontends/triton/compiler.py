"""Triton's own front end: from a `@triton.jit` function and its arguments' types to its IR."""

import os
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton._C.libtriton import ir, passes
from triton._utils import find_paths_if, get_iterable_path
from triton.backends.ascend.compiler import AscendBackend
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import create_function_from_signature

from opbase.core.errors import OpbaseError
from opbase.frontends.triton.ttir import Module, parse

# The front end asks for a name, and gives the same IR for all chips of the 910B's kind.
TARGET = GPUTarget("npu", "Ascend910B2", 0)
LIBRARY = os.path.dirname(triton.__file__) + os.sep


class Binding(NamedTuple):
    """A kernel's IR, with the values and Triton's types of its arguments that are no constants."""

    module: Module
    values: dict[str, Any]
    types: dict[str, str]

    def as_signed(self, name: str) -> int:
        bits, value = int(self.types[name][1:]), int(self.values[name])
        return value if bits == 1 else (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def bind(function: Any, arguments: Mapping[str, Any]) -> Binding:
    try:
        bound, specialization, options = _binder(function)(**arguments)
    except TypeError as error:
        raise TypeError(str(error).replace("dynamic_func", function.__name__)) from None
    given, kinds = [*bound.values()], tuple(kind for kind, _ in specialization)
    values, types, constants = {}, {}, list[Any]()
    for path in find_paths_if(kinds, lambda _, kind: isinstance(kind, str)):
        kind, value = get_iterable_path(kinds, path), get_iterable_path(given, path)
        if kind == "constexpr":
            constants.append((path, type(value), tuple(value) if type(value) is list else value))
        else:
            name = function.arg_names[path[0]] + "".join(f"[{n}]" for n in path[1:])
            values[name], types[name] = value, kind
    _check_options(tuple(options))
    debug = bool(options.get("debug", function.debug) or triton.knobs.runtime.debug)
    return Binding(
        _module(function, kinds, tuple(constants), debug, _globals(function)), values, types
    )


def _globals(function: Any) -> tuple[str, ...]:
    """Triton notes the ones that a kernel reads while it works out the kernel's key."""
    key, used = function.cache_key, function.used_global_vals
    return key, *[repr(scope.get(name)) for (name, _), (_, scope) in used.items()]


@cache
def _backend() -> Any:
    return AscendBackend(TARGET)


@lru_cache(maxsize=512)
def _binder(function: Any) -> Any:
    return create_function_from_signature(function.signature, function.params, _backend())


@cache
def _options(debug: bool) -> Any:
    return _backend().parse_options({"debug": debug, "sanitize_overflow": False})


def _check_options(names: tuple[str, ...]) -> None:
    for name in names:
        if not hasattr(_options(False), name):
            raise OpbaseError(f"{name} is neither an argument nor an option of the compiler")


def _float_atomics_kept() -> Any:
    """Triton spells a float's atomic max or min as two on its bits, which Ascend joins again."""

    def whole(name: str) -> Any:
        spelled_out = getattr(TritonSemantic, f"atomic_{name}")

        def atomic(self: Any, pointer: Any, value: Any, mask: Any, sem: str, scope: str) -> Any:
            if not pointer.type.scalar.element_ty.is_fp32():
                return spelled_out(self, pointer, value, mask, sem, scope)
            tensors = self.atom_red_typechecking_impl(pointer, value, mask, name)
            order = self._str_to_sem(sem), self._str_to_scope(scope)
            kind, handles = getattr(ir.ATOMIC_OP, name.upper()), [x.handle for x in tensors]
            result = self.builder.create_atomic_rmw(kind, *handles, *order)
            return self.tensor(result, tensors[1].type)

        return atomic

    return patch.multiple(TritonSemantic, atomic_max=whole("max"), atomic_min=whole("min"))


@lru_cache(maxsize=512)
def _module(function: Any, kinds: Any, constants: Any, debug: bool, _: object) -> Module:
    backend, context, options = _backend(), ir.context(), _options(debug)
    ir.load_dialects(context)
    backend.load_dialects(context)
    signature = dict(zip(function.arg_names, kinds, strict=True))
    source = ASTSource(function, signature, {path: value for path, _, value in constants})
    hooks = backend.get_codegen_implementation(options), backend.get_module_map()
    with _float_atomics_kept():
        module = source.make_ir(TARGET, options, *hooks, context)
    # What every back end runs first. Ascend's own passes after these are for its next stage.
    manager = ir.pass_manager(context)
    for add in (
        passes.common.add_inliner,
        passes.ttir.add_rewrite_tensor_descriptor_to_pointer,
        passes.ttir.add_combine,
        passes.common.add_canonicalizer,
        passes.ttir.add_reorder_broadcast,
        passes.common.add_cse,
        passes.common.add_licm,
        passes.common.add_symbol_dce,
    ):
        add(manager)
    manager.run(module, "ttir")
    return _parsed(str(module))


@lru_cache(maxsize=512)
def _parsed(text: str) -> Module:
    return parse(text, LIBRARY)


def forget_modules() -> None:
    """So that a benchmark starts cold."""
    _module.cache_clear()
    _parsed.cache_clear()
