"""`--multirun`: Hydra's sweeps, such as `seed=0,1,2` and `seed=range(5)`, as one run after another."""

import itertools
import math
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from lerobot_rl.cli.config.arguments import Argument, split_paths
from lerobot_rl.cli.config.compose import compose, read
from lerobot_rl.config.resolve import value_of
from lerobot_rl.errors import ConfigError, LeRobotRLError
from lerobot_rl.runs.folder import CONFIG, new_folder

_MOST_RUNS = 1000


def run_all(command: ModuleType, arguments: Sequence[str]) -> None:
    """Each run has a folder of its own in `output_dir`. One that fails does not keep the others from running."""
    kind, (paths, options) = command.Options, split_paths(arguments)
    if not hasattr(kind, "output_dir"):
        raise ConfigError("--multirun is for the commands that have an output_dir.")
    axes = [_alternatives(option) for option in options]
    if math.prod(map(len, axes)) > _MOST_RUNS:
        raise ConfigError(f"A sweep is limited to {_MOST_RUNS:,} runs.")
    resuming = [option for option in options if Argument.typed(option).name == "resume"]
    runs = [[option for option in run if option not in resuming] for run in itertools.product(*axes)]
    folders = [compose(kind, run).output_dir for run in runs]  # a misspelling is found before any run starts
    resume = value_of(kind, read(kind, resuming), "resume")
    if resume and None in folders:
        raise ConfigError("resume=true needs the sweep's folder, as output_dir=DIR.")
    swept = {option for axis in axes if len(axis) > 1 for option in axis}
    names = _names([[option for option in run if option in swept] for run in runs])
    if None in folders or len(set(folders)) < len(folders) or len(runs) == 1:  # else an experiment keeps them apart
        default = new_folder(None, "multirun") if None in folders else ""
        folders = [Path(folder or default, name).expanduser() for folder, name in zip(folders, names, strict=True)]
    failed = []
    for number, (run, name, folder) in enumerate(zip(runs, names, folders, strict=True), 1):
        print(f"Run {number} of {len(runs)}: {name}", flush=True)
        begun = ["resume=true"] if resume and Path(folder, CONFIG).exists() else []
        try:
            command.run([*paths, *run, f"output_dir={folder}", *begun])
        except Exception as error:  # such as running out of memory
            print(f"error: {error if isinstance(error, LeRobotRLError) else traceback.format_exc()}", file=sys.stderr)
            failed.append(name)
    if failed:
        raise ConfigError(f"{len(failed)} of {len(runs)} runs failed: {'; '.join(failed)}.")


def _alternatives(option: str) -> list[str]:
    """What Hydra's grammar does not take, such as a path with accents, is one value."""
    if Argument.typed(option).name == "output_dir":
        return [option]
    key, _, text = option.partition("=")
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if not override.is_sweep_override():
            return [option]
        values = itertools.islice(
            zip(override.sweep_iterator(), override.sweep_string_iterator(), strict=True), _MOST_RUNS + 1
        )
        return [f"{key}={value if isinstance(value, str) else escaped}" for value, escaped in values]
    except HydraException:
        return [option]


def _names(sweeps: list[list[str]]) -> list[str]:
    """As "seed=0,agent=sac". Where that is not unique, or too long, the runs are numbered as well."""
    names = [re.sub(r"[^\w=,.+-]+", "_", ",".join(sweep)).strip("_")[:150] or "run" for sweep in sweeps]
    return names if len(set(names)) == len(names) else [f"{number}_{name}" for number, name in enumerate(names)]
