"""YAML that people write by hand, with errors that name the line."""

import re
from pathlib import Path

import yaml

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError

NULL = "tag:yaml.org,2002:null"
MAX_DEPTH = 16
_MAX_BYTES, _MAX_ALIASES = 100_000, 16


def parse_mapping(path: Path, example: str) -> yaml.MappingNode:
    """Nodes rather than values: they keep their lines, their text as it was typed, and a key that is given twice."""
    with durable.disk_errors(f"read {path}"), path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of {_MAX_BYTES:,} bytes.")
    try:
        text = yaml.reader.Reader(content).buffer.rstrip("\0")
        # Text that is pasted from a web page may have no-break spaces in its layout.
        text = re.sub(r"^[ \xa0]+|(?<=[:-])\xa0", lambda gap: " " * len(gap[0]), text, flags=re.MULTILINE)
        depth = aliases = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent | yaml.CollectionEndEvent):
                depth += 1 if isinstance(event, yaml.CollectionStartEvent) else -1
            elif isinstance(event, yaml.AliasEvent):
                aliases += 1
            if depth > MAX_DEPTH or aliases > _MAX_ALIASES:
                raise ConfigError(f"{path} is over the limit of {MAX_DEPTH} levels or {_MAX_ALIASES} aliases.")
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path} is not UTF-8 text, at byte {error.position}. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise ConfigError(f"{path}, line {line}: This is not YAML: {error.problem}.{advice}") from error
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines such as '{example}', with a space after each colon.")
    return root
