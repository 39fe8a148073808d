"""The soft condition from which the scripted experts are built."""


def ramp(value: float, zero: float, one: float) -> float:
    """0 at `zero`, 1 at `one`, linear between them and flat beyond."""
    return min(max((value - zero) / (one - zero), 0.0), 1.0)
