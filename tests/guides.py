"""Follows a guide of docs/guides as a reader does: each block in order, in the working directory."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from lerobot_rl.cli.main import main

GUIDES = Path(__file__).parents[1] / "docs" / "guides"


class Followed(NamedTuple):
    printed: dict  # by each command, under its line
    names: dict  # that the Python blocks defined

    def output_of(self, words):
        (output,) = [output for line, output in self.printed.items() if words in line]
        return output


def follow(guide, *, extra=None, variables=None, instead=None):
    """Runs the `sh` and `python` blocks, and fails if one does. A block that starts with `# NAME.py` or `# NAME.yaml`
    is saved as that file. `lerobot-rl` runs in this process, which spares each command the seconds of importing torch.

    Args:
        extra: Options to append to each command that contains some words: `{"train": "offline_steps=20"}`.
        variables: Shell variables, such as a port, which win over those that the guide sets.
        instead: For each command that contains some words, a function to call with its arguments. This is for those
            that run until Ctrl-C. It may return what they print.
    """
    extra, instead, followed = extra or {}, instead or {}, Followed({}, {"__name__": "__main__"})
    shell = _Shell(variables or {})
    for language, block in re.findall(r"^ *```(\w+)\n(.*?)^ *```", (GUIDES / guide).read_text(), re.S | re.M):
        if file := re.match(r"# ([\w/]+\.(?:py|yaml))\n", block):
            Path(file[1]).parent.mkdir(exist_ok=True)
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(compile(block, guide, "exec"), followed.names)
        elif language == "sh":
            for line in filter(None, map(str.strip, block.replace("\\\n", "").splitlines())):
                followed.printed[line] = _run(line, shell, extra, instead)
    unused = [words for words in [*extra, *instead] if not any(words in line for line in followed.printed)]
    assert not unused, f"No command of {guide} contains {unused}"
    return followed


def _run(line, shell, extra, instead):
    if assignment := re.match(r"(?:export +)?(\w+)=", line):
        return shell.assign(assignment[1], line)
    if not line.startswith("lerobot-rl "):
        return shell.run(line)
    arguments = shell.split(line)[1:]
    arguments += [option for words, options in extra.items() if words in line for option in shlex.split(options)]
    for words, function in instead.items():
        if words in line:
            return function(arguments) or ""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(arguments)
    print(f"$ {line}\n{output.getvalue()}")
    assert status == 0, f"`{line}` failed"
    return output.getvalue()


class _Shell:
    """Bash does the quoting, the variables and the globs. Variables last from one line to the next."""

    def __init__(self, fixed):
        self.fixed = {name: str(value) for name, value in fixed.items()}
        self.variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(self, script):
        environment = os.environ | self.variables | self.fixed
        command = ["bash", "-eu", "-o", "pipefail", "-c", script]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    def split(self, line):
        return self.run(rf"printf '%s\0' {line}").split("\0")[:-1]

    def assign(self, name, line):
        self.variables[name] = self.run(f'{line}\nprintf %s "${name}"')
        return ""
