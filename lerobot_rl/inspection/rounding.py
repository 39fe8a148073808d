"""Numbers for people to read."""

from typing import SupportsFloat


def rounded(number: SupportsFloat) -> str:
    """Four significant digits, or a large number's whole part: 0.1235 and 23,980. Only the extremes get an exponent."""
    value = float(number)
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 1e12 else f"{value:.4g}"
