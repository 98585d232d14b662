"""A loaded workload, and the workloads that derive from it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hwmodel.spec.chip import Chip
from opbase.core.chips import ChipLike, chip_in, load_chip
from opbase.core.documents import Document, Keys, read_document, value_at
from opbase.core.errors import OpbaseError, unknown
from opbase.core.files import sealed, write_text
from opbase.core.forms import validated
from opbase.core.inputs import note_input, recording_inputs
from opbase.core.shipped import find_file
from opbase.core.source import Source
from opbase.frontends.workload.params import resolve_params
from opbase.frontends.workload.spec import CHIP_PREFIX, DEFAULT_VARIANT, WorkloadSpec
from opbase.frontends.workload.writing import WRITTEN_WORKLOAD, workload_yaml
from opbase.runtime.device import DEFAULT_CHIP


@dataclass(frozen=True)
class Workload:
    """It never changes: each `with_` method gives a new one."""

    document: Document
    spec: WorkloadSpec
    chip: Chip
    settings: Mapping[str, Any] = field(default_factory=dict)  # params set from outside the file
    chip_settings: Mapping[str, Any] = field(default_factory=dict)  # likewise, for any chip

    @property
    def name(self) -> str:
        return self.spec.name or self.document.path.stem

    @property
    def label(self) -> str:
        """What reports of claims and baselines call it."""
        given = {**self.settings, **{CHIP_PREFIX + k: v for k, v in self.chip_settings.items()}}
        settings = ", ".join(f"{key}={value}" for key, value in sorted(given.items()))
        return f"{self.name} on {self.chip.name}" + (f" with {settings}" if settings else "")

    @property
    def variant_names(self) -> list[str]:
        return self.spec.variant_names

    @cached_property
    def tells_ranks_apart(self) -> bool:
        """If nothing mentions `rank`, one rank can be timed for all."""
        parts = [self.document.data.get(key) for key in ("tensors", "streams", "steps")]
        parts += [[*self.formulas_of(variant).values()] for variant in self.variant_names]
        return re.search(r"\brank\b", repr(parts)) is not None

    def formulas_of(self, variant: str = DEFAULT_VARIANT) -> dict[str, Any]:
        """Each param as written. Settings go over the file's params, and a variant over both."""
        own = {k: v for k, v in self._overrides(variant).items() if k in self.spec.params}
        return {**self.spec.params, **self.settings, **own}

    def params_of(self, variant: str = DEFAULT_VARIANT) -> dict[str, Any]:
        own = self._overrides(variant)

        def blame(name: str, problem: str) -> OpbaseError:
            if name in self.settings and name not in own:
                return OpbaseError(f"--set {name}={self.settings[name]}: {problem}")
            keys = ("variants", variant, name) if name in own else ("params", name)
            return self.document.error(keys, f"{name}: {problem}")

        return resolve_params(self.formulas_of(variant), blame)

    def chip_of(self, variant: str = DEFAULT_VARIANT) -> Chip:
        own, chip = self._overrides(variant), self.chip
        if "chip" in own:
            named = chip_in(self.document, ("variants", variant, "chip"))
            chip = load_chip(named, self.chip_settings)
        try:
            return load_chip(chip, _chip_settings(own))
        except OpbaseError as error:
            raise self.document.error(("variants", variant), str(error)) from None

    def with_settings(self, settings: Mapping[str, Any]) -> Workload:
        """Each key is a param, `chip`, or `chip.` and a dotted path, as for `--set`."""
        params = {k: _as_data(v) for k, v in settings.items() if k.partition(".")[0] != "chip"}
        for key in params:
            if key not in self.spec.params:
                raise OpbaseError(
                    f"cannot set {key!r} in {self.document.path}: "
                    f"{unknown('param', key, self.spec.params)}; "
                    f"a chip setting starts with '{CHIP_PREFIX}'"
                )
        of_chip = {**self.chip_settings, **_chip_settings(settings)}
        if "chip" in settings:
            chip = load_chip(str(settings["chip"]), of_chip)
        else:
            chip = load_chip(self.chip, _chip_settings(settings))
        return replace(self, chip=chip, settings={**self.settings, **params}, chip_settings=of_chip)

    def only(self, variant: str) -> Workload:
        """One variant as the default, without the other variants and the claims that need them."""
        data = {k: v for k, v in self.document.data.items() if k not in ("variants", "claims")}
        claims = [
            {key: value for key, value in written.items() if key != "variant"}
            for written, claim in zip(
                self.document.data.get("claims") or (), self.spec.claims, strict=True
            )
            if claim.variant == variant and claim.baseline is None
        ]
        document = replace(self.document, data=data | ({"claims": claims} if claims else {}))
        own = {k: v for k, v in self._overrides(variant).items() if k in self.spec.params}
        settings = {**self.settings, **own}
        of_chip = {**self.chip_settings, **_chip_settings(self._overrides(variant))}
        return Workload(document, _spec(document), self.chip_of(variant), settings, of_chip)

    @cached_property
    def op_steps(self) -> dict[Source, list[Keys]]:
        """The `op` steps on each line. A kernel's span names its line."""
        found: dict[Source, list[Keys]] = {}
        for keys in _steps("op", self.document.data):
            found.setdefault(self.document.locate(keys), []).append(keys)
        return found

    def with_tiling(self, steps: Source | Sequence[Source], tiling: Mapping[str, Any]) -> Workload:
        """Replaces the tiling of the `op` step at a line, or at each of several."""
        document = self.document
        for step in [steps] if isinstance(steps, Source) else steps:
            places = self.op_steps.get(step, [])
            if len(places) != 1:
                raise OpbaseError(
                    f"{step} holds {len(places)} `op` steps; give each a line of its own"
                )
            document = document.with_value((*places[0], "tiling"), _as_data(tiling))
        return replace(self, document=document, spec=_spec(document))

    def file_names(self, kind: str) -> dict[tuple[str | int, ...], str]:
        """What each step with that key says, by its place: a path, a name or a param."""
        places = [(*keys, kind) for keys in _steps(kind, self.document.data)]
        return {keys: str(value_at(self.document.data, keys)) for keys in places}

    def to_yaml(self, folder: Path = Path()) -> str:
        """The text of a file in `folder` that runs as this workload does."""
        return workload_yaml(self, folder)

    def write(self, path: str | Path) -> None:
        """It replaces only a workload that opbase wrote, and never this one's own file."""
        with recording_inputs():
            note_input(self.document.path)
            write_text(Path(path), sealed(self.to_yaml(Path(path).parent)), WRITTEN_WORKLOAD)

    def _overrides(self, variant: str) -> Mapping[str, Any]:
        if variant != DEFAULT_VARIANT and variant not in self.spec.variants:
            raise OpbaseError(unknown("variant", variant, self.variant_names))
        return self.spec.variants.get(variant) or {}


def load_workload(
    workload: str | Path, chip: ChipLike | None = None, settings: Mapping[str, Any] | None = None
) -> Workload:
    """A workload from a file, or a shipped one by name. `chip` replaces the file's chip."""
    document = read_document(find_file("workloads", workload))
    spec = _spec(document)
    if chip is None:
        chip = DEFAULT_CHIP if spec.chip is None else chip_in(document, ("chip",))
    return Workload(document, spec, load_chip(chip)).with_settings(settings or {})


def _spec(document: Document) -> WorkloadSpec:
    return validated(WorkloadSpec, document.data, document.error)


def _chip_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key.removeprefix(CHIP_PREFIX): value
        for key, value in settings.items()
        if key.startswith(CHIP_PREFIX)
    }


def _steps(kind: str, data: Any, keys: Keys = ()) -> Iterator[Keys]:
    if isinstance(data, dict) and kind in data and keys and isinstance(keys[-1], int):
        yield keys
    else:
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            if isinstance(value, (dict, list)):
                yield from _steps(kind, value, (*keys, key))


def _as_data(value: Any) -> Any:
    """Python and NumPy values as a file would hold them."""
    if isinstance(value, Mapping):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
