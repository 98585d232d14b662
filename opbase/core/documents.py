"""YAML files that remember the line of each value."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SequenceNode
from ruamel.yaml.error import YAMLError

from opbase.core.errors import OpbaseError
from opbase.core.source import Source

Keys = Sequence[str | int]


@dataclass
class Document:
    path: Path
    data: dict[str, Any]
    root: Node

    def locate(self, keys: Keys) -> Source:
        """The line of the value at a path of keys, or of the nearest value that holds it."""
        node, line = self.root, self.root.start_mark.line
        for key in keys:
            if isinstance(node, MappingNode):
                for name, value in node.value:
                    if name.value == str(key):
                        node, line = value, name.start_mark.line
                        break
            elif isinstance(node, SequenceNode) and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
                line = node.start_mark.line
        return Source(str(self.path), line + 1)


def read_document(path: Path) -> Document:
    yaml = YAML(typ="safe", pure=True)
    try:
        root = yaml.compose(path.read_bytes())
        data = None if root is None else yaml.constructor.construct_document(root)
    except (YAMLError, OSError) as error:
        raise OpbaseError(f"{path}: {error}") from None
    if not isinstance(data, dict):
        raise OpbaseError(f"{path}:1: expected keys and values, such as 'chip: ascend910b2'")
    return Document(path, data, root)
