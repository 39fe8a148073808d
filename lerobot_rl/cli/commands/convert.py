"""Turn one or several datasets, merged in order, into a buffer, an xArm pickle or a LeRobotDataset v3.

lerobot-rl convert SOURCE [SOURCE …] DESTINATION
lerobot-rl convert runs/demos demos_lerobot format=lerobot drop=[3,7]
lerobot-rl convert runs/demos me/lift_cube push=true
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError
from lerobot_rl.runs.choices import LoadOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(LoadOptions):
    format: Annotated[str | None, "buffer, xarm or lerobot; by default xarm for a .pkl name, else buffer"] = None
    task: Annotated[str, "a task for all the episodes, in place of their own"] = ""
    video: Annotated[bool | None, "false stores a LeRobotDataset's frames losslessly; by default, as its source"] = None
    like: Annotated[str | None, "a LeRobotDataset whose features the export gets, so that LeRobot merges them"] = None
    push: Annotated[bool, "upload a LeRobotDataset to the Hugging Face Hub; the destination is its id"] = False
    private: Annotated[bool, "false makes a new repository public, or pushes to a public one"] = True
    replace: Annotated[bool, "push to a repository that holds other files, and delete those"] = False


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    options = compose(Options, rest)
    if len(paths) < 2:
        raise ConfigError("convert needs a source and a destination: lerobot-rl convert SOURCE DESTINATION.")

    from lerobot_rl.data.convert import convert

    convert(paths[:-1], paths[-1], **vars(options))
    print(f"{'Pushed' if options.push else 'Wrote'} {paths[-1]}.")
