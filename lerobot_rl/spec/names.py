"""The order of names, wherever a file's or a dict's own order must not matter."""

import re


def natural_order(name: object) -> list[tuple[int, str]]:
    """A sort key that puts "transitions_2" before "transitions_10"."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if part.isdigit() else (0, part)
        for part in re.split(r"(\d+)", str(name))
    ]
