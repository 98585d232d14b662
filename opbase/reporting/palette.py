"""Colours and labels, the same in every picture."""

from hwmodel.spec.units import format_time

INK, MUTED, RULE, BAND = "#1f2937", "#6b7280", "#e5e7eb", "#f6f7f9"
_BLUE, _GREEN, _AMBER, _ROSE = "#3566d6", "#17997a", "#e8a02c", "#d9567b"
_VIOLET, _CYAN, _GREY = "#8358d0", "#3aa7c9", "#7c8798"

COLORS = {
    "cube": _BLUE,
    "vector": _GREEN,
    "mixed": _VIOLET,
    "h2d": _AMBER,
    "d2h": _ROSE,
    "d2d": _CYAN,
    "link": "#a86a3d",
    "host": _GREY,
    "wait": "#e1e4ea",
    "range": "#b9c4dd",
    "load": _AMBER,
    "move": _CYAN,
    "store": _ROSE,
    "scalar": _GREY,
    "ddr": _VIOLET,
    "sram": _CYAN,
}
BOUND_COLORS = {
    "cube": _BLUE,
    "vector": _GREEN,
    "DDR": _VIOLET,
    "L2": _CYAN,
    "H2D copy": _AMBER,
    "D2H copy": _ROSE,
    "D2D copy": "#8fd0e3",
    "chip link": COLORS["link"],
    "MTE2": "#8a9a2b",
    "vector MTE2": "#8a9a2b",
    "MTE1": "#2b7f99",
    "FIX": "#a83a5c",
    "MTE3": "#a83a5c",
    "launch": "#b9c4dd",
    "idle": COLORS["wait"],
}
SERIES = (_BLUE, _AMBER, _GREEN, _ROSE, _VIOLET, _CYAN, _GREY)


def color_of(category: str) -> str:
    return COLORS.get(category, _GREY)


def percent_text(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def time_text(microseconds: float) -> str:
    return format_time(microseconds).replace("us", "µs")


def time_unit(longest_us: float) -> tuple[str, float]:
    """The unit for an axis that reaches that far, and the microseconds in it."""
    if longest_us >= 2e6:
        return "s", 1e6
    return ("ms", 1e3) if longest_us >= 2e3 else ("µs", 1.0)


def shortened(text: str, most: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 1] + "…"
