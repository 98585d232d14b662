"""Colours and labels. A resource has one colour, in every picture and on the page."""

INK, MUTED, RULE, BAND = "#1f2937", "#6b7280", "#e5e7eb", "#f6f7f9"
_BLUE, _GREEN, _AMBER, _ROSE = "#3566d6", "#17997a", "#e8a02c", "#d9567b"
_VIOLET, _CYAN, _GREY = "#8358d0", "#3aa7c9", "#7c8798"

# Each category's name in legends, and its colour.
CATEGORIES = {
    "cube": ("cube", _BLUE),
    "vector": ("vector", _GREEN),
    "mixed": ("cube + vector", "#14566b"),
    "h2d": ("H2D copy", _AMBER),
    "d2h": ("D2H copy", _ROSE),
    "d2d": ("D2D copy", "#e8703c"),
    "link": ("chip link", "#96603a"),
    "host": ("host", _GREY),
    "load": ("MTE2", "#8a9a2b"),
    "move": ("MTE1", _CYAN),
    "fix": ("FIX", "#a83a5c"),
    "vector_load": ("vector MTE2", "#b5c25a"),
    "store": ("MTE3", "#cf8496"),
    "scalar": ("scalar", "#414b5a"),
    "stall": ("waiting for memory", "#d9c9f2"),
    "wait": ("waiting", "#dcdfe6"),
    "range": ("range", "#c5d3e8"),
}
COLORS = {category: color for category, (_, color) in CATEGORIES.items()}
COLORS |= {"ddr": _VIOLET, "sram": "#c678c4", "live": "#69717d", "pool": "#d5d9e0"}
BOUND_COLORS = dict(CATEGORIES.values()) | {
    "DDR": COLORS["ddr"],
    "L2": COLORS["sram"],
    "vector scalar": COLORS["scalar"],
    "launch": "#e9d8a6",
    "idle": COLORS["wait"],
    "(host and gaps)": COLORS["wait"],
    "other ranks": "#d8bfa8",
}
RESOURCE_NAMES = {
    "cube": "cube",
    "vector": "vector",
    "ddr": "DDR",
    "sram": "L2",
    "h2d": "H2D",
    "d2h": "D2H",
    "link": "chip link",
    "host": "host",
}
SERIES = (_BLUE, _AMBER, _GREEN, _ROSE, _VIOLET, _CYAN, _GREY)


def color_of(category: str) -> str:
    return COLORS.get(category, _GREY)


def percent_text(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def time_unit(longest_us: float) -> tuple[str, float]:
    """The unit for an axis that reaches that far, and the microseconds in it."""
    if longest_us >= 1e6:
        return "s", 1e6
    return ("ms", 1e3) if longest_us >= 1e3 else ("us", 1.0)


def shortened(text: str, most: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 1] + "…"
