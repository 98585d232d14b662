"""Results as JSON files, indented as `--json` prints them."""

import json
from pathlib import Path

from opbase.core.files import write_text


def write_json(path: Path, data: object) -> None:
    write_text(path, json.dumps(data, indent=2) + "\n")
