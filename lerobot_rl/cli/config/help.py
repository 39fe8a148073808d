"""What `COMMAND --help` lists. The config files' comments are the reference for the options."""

from collections.abc import Iterator, Sequence

from lerobot_rl.cli.config.options import CONFIGS, choice_of, choices, content_of, file_of, groups_of, named_groups


def describe(command: str, arguments: Sequence[str]) -> str:
    """The command's options, and those of the choice that it or `arguments` makes in each group."""
    groups = groups_of(command)
    named = dict(map(choice_of, named_groups(command, arguments)))
    chosen = groups | _choices_of(named.get("experiment")) | named
    sections = ["\n".join(_lines(file_of(command), ""))]
    for group in groups:
        lines = [f"{group}={'|'.join(choices(group))}"]
        if group != "experiment":
            lines += [f"  With {group}={chosen[group]}:", *_lines(f"{group}/{chosen[group]}", f"  {group}.")]
        sections.append("\n".join(lines))
    if not any(sections):
        return "It has no options."
    hint = ["For the options of another choice, name it before --help."] * bool(groups)
    return "\n\n".join(["Options, with their defaults:", *filter(None, sections), *hint])


def _choices_of(experiment: str | None) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for entry in content_of(f"experiment/{experiment}").get("defaults", []) if experiment else ():
        chosen |= _choices_of(entry) if isinstance(entry, str) else {k.split("/")[-1]: v for k, v in entry.items()}
    return chosen


def _lines(name: str, prefix: str) -> Iterator[str]:
    """A file's own options, and then those of the files that it includes."""
    parent = ""
    for line in (CONFIGS / f"{name}.yaml").read_text(encoding="utf-8").splitlines():
        setting, _, comment = (part.strip() for part in line.partition("#"))
        if not setting or line.startswith(("defaults:", "  - ")):
            continue
        key, _, value = setting.partition(":")
        if not value:
            parent = f"{key}."
        option = f"{parent * line.startswith(' ')}{key}={value.replace(' ', '')}" if value else f"{parent}*"
        if value or comment:
            yield f"{prefix + option:<32}  {comment}".rstrip()
    for entry in content_of(name).get("defaults", []):
        if isinstance(entry, str) and entry != "_self_":
            included, _, package = entry.partition("@")
            folder = "" if included.startswith("/") else name.rpartition("/")[0]
            inside = "" if package in ("", "_here_") else f"{package}."
            yield from _lines(f"{folder}/{included}".lstrip("/"), prefix + inside)
