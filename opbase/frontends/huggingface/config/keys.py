"""The keys of a config, each checked as it is read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opbase.core.errors import OpbaseError, unknown
from opbase.core.forms import quoted

MOST_UNITS = 4096  # layers, heads or experts
_MOST = 1 << 30
# Of several names for one key, the first that the file has counts.
_NAMES = (
    ("n_embd", "hidden_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_head", "num_attention_heads"),
    ("n_inner", "intermediate_size"),
    ("n_positions", "max_position_embeddings"),
    ("layer_norm_epsilon", "rms_norm_eps"),
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("num_experts_per_tok", "top_k_experts"),
    ("hidden_activation", "activation_function", "hidden_act"),
    ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules"),
    ("rope_scaling", "rope_parameters"),
    ("dtype", "torch_dtype"),
)
_ALIASES = {name: names for names in _NAMES for name in names}


class Keys:
    """The user's `settings` win over the file's `data`, and that over the family's `defaults`.

    A null counts as left out, except to the `optional` readers, for which it means none.
    """

    def __init__(
        self, data: Mapping[str, Any], settings: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        self._data, self._settings, self._defaults = data, settings, defaults
        self._read: set[str] = set()

    def has(self, key: str) -> bool:
        names = _ALIASES.get(key, (key,))
        return any(name in source for source in (self._settings, self._data) for name in names)

    def check_settings(self) -> None:
        """A setting that nothing has read would have no effect."""
        for key in self._settings.keys() - self._read:
            raise OpbaseError(f"cannot set it: {unknown('key', key, self._read)}")

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = _MOST) -> int:
        def is_valid(value: Any) -> bool:
            return isinstance(value, int | float) and least <= value <= most and value % 1 == 0

        return int(self._get(key, default, is_valid, f"a whole number from {least} to {most}"))

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        return self.size(key, default, least, MOST_UNITS)

    def optional_size(self, key: str, most: int = _MOST) -> int | None:
        return None if self._is_none(key) else self.size(key, most=most)

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, is_positive, "a number above 0"))

    def optional_number(self, key: str) -> float | None:
        return None if self._is_none(key) else self.number(key)

    def flag(self, key: str, default: bool = False) -> bool:
        """Some configs have a number for true."""
        return bool(self._get(key, default, lambda x: isinstance(x, int), "true or false", bool))

    def choice(self, key: str, choices: Sequence[str], default: str | None = None) -> str:
        return str(self._get(key, default, choices.__contains__, f"one of {', '.join(choices)}"))

    def value(self, key: str, kind: type) -> Any:
        """Text, a list or a mapping; empty if there is none."""
        expected = {"list": "a list", "dict": "keys and values"}.get(kind.__name__, "text")
        return self._get(key, kind(), lambda value: isinstance(value, kind), expected)

    def of_layer(self, key: str, layer: int, choices: Sequence[Any]) -> Any:
        """The layer's entry in a list, which repeats for more layers, or None without the list."""
        listed = self.value(key, list)
        if listed and (entry := listed[layer % len(listed)]) not in choices:
            raise OpbaseError(f"{key} has {quoted(entry)}; this family has {quoted(choices)}")
        return entry if listed else None

    def _is_none(self, key: str) -> bool:
        names = _ALIASES.get(key, (key,))
        self._read.update(names)
        for source in (self._settings, self._data, self._defaults):
            if given := [source[name] for name in names if name in source]:
                return all(value is None for value in given)
        return True

    def _get(
        self, key: str, default: Any, is_valid: Callable[[Any], bool], expected: str, *also: type
    ) -> Any:
        names = _ALIASES.get(key, (key,))
        self._read.update(names)
        for source in (self._settings, self._data, self._defaults):
            for name in names:
                if (value := source.get(name)) is None:
                    continue
                if (isinstance(value, bool) and bool not in also) or not is_valid(value):
                    raise OpbaseError(f"{name} is {quoted(value)}: it should be {expected}")
                return value
        if default is None:
            raise OpbaseError(f"{key!r} is missing")
        return default


def is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < 1e300
