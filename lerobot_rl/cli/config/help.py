"""What `COMMAND --help` lists: the options as the other arguments leave them, with their descriptions."""

import dataclasses
import json
from collections.abc import Iterator, Sequence

from omegaconf import DictConfig, OmegaConf

from lerobot_rl.cli.config import compose, experiments
from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.runs.options import groups_of


def describe(kind: type, typed: Sequence[str]) -> str:
    config, groups = compose.composed(kind, compose.read(kind, split_paths(typed)[1]), {}), groups_of(kind)
    if not (own := [name for name in map(str, config) if name not in groups]):
        return "It has no options."
    sections = ["Options, with their defaults:", "\n".join(_lines(config, own, ""))]
    for name, group in groups.items():
        chosen = group.implied(OmegaConf.to_container(config[name])[group.KEY])  # type: ignore[call-overload,index]
        settings = _lines(config[name], [key for key in config[name] if key != "name"], f"  {name}.")
        sections.append("\n".join([f"{name}={'|'.join(sorted(group.names()))}", f"  With {name}={chosen}:", *settings]))
    if hasattr(kind, "experiment"):
        sections.append(f"experiment={'|'.join(experiments.ours())}")
    if groups:
        sections.append("For the options of another choice, name it before --help.")
    return "\n\n".join(sections)


def _lines(config: DictConfig, names: Sequence[str], prefix: str) -> Iterator[str]:
    values: dict = OmegaConf.to_container(config)  # type: ignore[assignment]
    descriptions = {each.name: each.metadata.get("help") for each in dataclasses.fields(OmegaConf.get_type(config))}  # type: ignore[arg-type]
    for name in names:
        if isinstance(value := values[name], dict) and dataclasses.is_dataclass(OmegaConf.get_type(config[name])):
            yield from _lines(config[name], list(value), f"{prefix}{name}.")
        else:
            text = json.dumps(value, separators=(",", ":")) if value == "" or not isinstance(value, str) else value
            yield f"{f'{prefix}{name}={text}':<32}  {descriptions.get(name) or ''}".rstrip()
