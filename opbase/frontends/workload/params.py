"""Params may be written in terms of each other, in any order."""

from collections.abc import Callable, Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from opbase.core.documents import MAX_DEPTH
from opbase.core.errors import OpbaseError
from opbase.frontends.workload.expressions import names_in, resolve

MAX_ITEMS = 100_000


def resolve_params(
    written: Mapping[str, Any], blame: Callable[[str, str], OpbaseError]
) -> dict[str, Any]:
    """`blame` makes the error, from a param's name and what is wrong with it."""
    values: dict[str, Any] = {}
    needs: dict[str, list[str]] = {}
    name = ""
    try:
        for name, value in written.items():
            needs[name] = sorted(_names_used(name, value) & written.keys())
        for name in TopologicalSorter(needs).static_order():
            values[name] = resolve(written[name], values)
            # Lists that hold each other could otherwise double at every param.
            if any(count == MAX_ITEMS for count, _ in enumerate(_items(values[name]))):
                raise OpbaseError(f"over the limit of {MAX_ITEMS:,} items")
    except CycleError as error:
        circle = error.args[1]
        raise blame(circle[0], f"it depends on itself: {' -> '.join(circle)}") from None
    except OpbaseError as error:
        raise blame(name, str(error)) from None
    return {name: values[name] for name in written}


def dependents(written: Mapping[str, Any], given: Collection[str]) -> list[str]:
    """The params that are written in terms of the `given` ones, each after those that it uses."""
    needs = {name: _names_used(name, value) for name, value in written.items() if name not in given}
    found: list[str] = []
    for name in TopologicalSorter(needs).static_order():
        if not needs.get(name, set()).isdisjoint((*given, *found)):
            found.append(name)
    return found


def _names_used(name: str, value: Any) -> set[str]:
    texts = [item for item in _items(value) if isinstance(item, str) and item != name]
    return {used for text in texts for used in names_in(text)}


def _items(value: Any, depth: int = 0) -> Iterator[Any]:
    if depth > MAX_DEPTH:
        raise OpbaseError(f"nested deeper than the limit of {MAX_DEPTH} levels")
    yield value
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _items(item, depth + 1)
