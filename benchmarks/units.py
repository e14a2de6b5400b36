"""Figures as text, for the terminal and the report alike."""

BLANK = "–"


def _digits(x: float) -> str:
    return f"{x:,.0f}" if x >= 99.95 else f"{x:#.3g}"


def seconds(x: float | None) -> str:
    if x is None:
        return BLANK
    scale, unit = (1, "s") if abs(x) >= 1 else (1e3, "ms") if abs(x) >= 1e-3 else (1e6, "µs")
    return f"{_digits(x * scale)} {unit}"


def megabytes(x: int | None) -> str:
    return BLANK if x is None else f"{_digits(x / 1e6)} MB"


def times(x: float | None) -> str:
    return BLANK if x is None else f"{_digits(x)}×"
