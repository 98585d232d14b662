"""Hooks on imports, so that a script pays for a framework only if it uses it."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


def when_imported(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Runs the action once, as soon as the module has been imported. The result cancels that."""
    watcher = _Watcher(name, action)
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.cancel


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self.cancel()
                self._action()

            loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def provide(name: str, ours: str, needs: str) -> None:
    """Makes `import name`, and of its submodules, give our package, if `needs` is installed."""
    if not any(isinstance(each, _Alias) and each.name == name for each in sys.meta_path):
        sys.meta_path.insert(0, _Alias(name, ours, needs))


class _Alias(MetaPathFinder, Loader):
    def __init__(self, name: str, ours: str, needs: str) -> None:
        self.name, self._ours, self._needs = name, ours, needs

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, dot, rest = name.partition(".")
        if package != self.name or not find_spec(self._ours + dot + rest if dot else self._needs):
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        import_module(self._needs)
        name = module.__name__
        sys.modules[name] = import_module(self._ours + name.removeprefix(self.name))
