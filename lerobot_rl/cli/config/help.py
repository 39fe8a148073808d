"""What `COMMAND --help` lists: the options as the other arguments leave them, with their descriptions."""

import json
from collections.abc import Sequence

from lerobot_rl.cli.config import compose, experiments
from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.config.options import groups_of, options_of
from lerobot_rl.config.resolve import Layered, layer


def describe(kind: type, typed: Sequence[str]) -> str:
    layered = layer(kind, compose.read(kind, split_paths(typed)[1]))
    groups = groups_of(kind)
    if not options_of(kind):
        return "It has no options."
    sections = ["Options, with their defaults:", "\n".join(_line(key, layered) for key in options_of(kind))]
    for name, group in groups.items():
        chosen = group.kind_of(layered.values[f"{name}.{group.KEY}"])
        keys = [key for key in layered.values if key.startswith(f"{name}.") and key != f"{name}.name"]
        heading = [f"{name}={'|'.join(sorted(group.names()))}", f"  With {name}={chosen}:"]
        sections.append("\n".join([*heading, *(_line(key, layered, "  ") for key in keys)]))
    if hasattr(kind, "experiment"):
        sections.append(f"experiment={'|'.join(experiments.ours())}")
    if groups:
        sections.append("For the options of another choice, name it before --help.")
    return "\n\n".join(sections)


def _line(key: str, layered: Layered, indent: str = "") -> str:
    value = layered.values[key]
    text = value if value and isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    description = layered.options[key].description if key in layered.options else ""
    return f"{f'{indent}{key}={text}':<32}  {description}".rstrip()
