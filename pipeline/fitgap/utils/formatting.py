"""Numbers and settings in words, written the same way in reports, MLflow and the terminal."""

import math
from typing import Any

MISSING = "–"


def value(setting: Any) -> str:
    """As it could be typed in params.yaml."""
    if isinstance(setting, list | tuple):
        return "[" + ", ".join(map(value, setting)) + "]"
    if setting is None or isinstance(setting, bool):
        return {None: "null", True: "true", False: "false"}[setting]
    if isinstance(setting, float):
        if 0 < setting < 1e-3:
            mantissa, exponent = f"{setting:.9e}".split("e")
            return f"{float(mantissa):.10g}e{int(exponent)}"
        return f"{setting:.10g}"
    return str(setting)


def percent(share: float | None) -> str:
    if share is None or math.isnan(share):
        return MISSING
    return f"{100 * share:.{2 if 0 < share < 0.01 else 1}f}%"


def points(difference: float) -> str:
    """The size of a difference between two shares."""
    size = 100 * abs(difference)
    return f"{size:.{2 if 0 < size < 0.1 else 1}f} points"


def signed(difference: float) -> str:
    """In points."""
    return f"{100 * difference:+.1f}".replace("-", "−")


def number(amount: float) -> str:
    if math.isnan(amount):
        return MISSING
    return f"{amount:,.0f}" if 1000 <= abs(amount) < 1e9 else f"{amount:#.3g}".rstrip(".")


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.{3 if p < 0.1 else 2}f}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 'es' if noun.endswith('s') else 's'}"
