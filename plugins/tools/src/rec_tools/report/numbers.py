"""Numbers as people read them."""

import math


def precise(value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    if abs(value) >= 1e12 or 0 < abs(value) < 1e-4:
        return f"{value:.1e}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{4 if abs(value) < 10 else 2}f}"


def compact(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    if seconds < 3600:
        return f"{seconds // 60:.0f} min {int(seconds % 60)} s"
    return f"{seconds // 3600:.0f} h {seconds % 3600 // 60:.0f} min"
