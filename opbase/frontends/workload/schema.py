"""JSON Schemas of workloads and chip files, for editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from hwmodel.spec.chip import Chip
from opbase.core.forms import Form
from opbase.frontends.workload.spec import WorkloadSpec
from opbase.frontends.workload.steps.base import STEP_KINDS, STEP_SCHEMA_MARK

Schema = dict[str, Any]


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def workload_schema() -> Schema:
    kinds = [kind for _, kind in sorted(STEP_KINDS.items())]
    models: list[type[Form]] = [WorkloadSpec, *kinds]
    definitions = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_Generator
    )[1]["$defs"]
    for kind in kinds:
        required = definitions[kind.__name__].get("required", [])
        definitions[kind.__name__]["required"] = sorted({kind.key, *required})
    choices = [{"$ref": f"#/$defs/{kind.__name__}"} for kind in kinds]
    definitions["Step"] = {"anyOf": [*choices, {"const": "synchronize"}]}
    root = definitions.pop(WorkloadSpec.__name__)
    return _published("opbase workload", _linked({**root, "$defs": definitions}))


def chip_schema() -> Schema:
    """No key is required, since a file may take any of them from the chip that it extends."""
    schema = Chip.model_json_schema(schema_generator=_Generator)
    for part in (schema, *schema["$defs"].values()):
        part.pop("required", None)
    extends = {"type": "string", "description": "A shipped chip, or a file relative to this one"}
    schema["properties"] = {"extends": extends, **schema["properties"]}
    return _published("opbase chip", schema)


def _published(title: str, schema: Schema) -> Schema:
    return {"$schema": _Generator.schema_dialect, **schema, "title": title}


def _linked(schema: Any) -> Any:
    """The table of steps is open, so the models only mark where a step goes."""
    if schema == {"description": STEP_SCHEMA_MARK}:
        return {"$ref": "#/$defs/Step"}
    if isinstance(schema, dict):
        return {key: _linked(value) for key, value in schema.items()}
    return [_linked(item) for item in schema] if isinstance(schema, list) else schema
