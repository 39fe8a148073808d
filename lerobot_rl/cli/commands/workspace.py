"""Record the box in which the gripper may move, by moving it there by hand. Torque stays off.

lerobot-rl workspace robot=desk
lerobot-rl workspace port=/dev/ttyACM0 path=workspace.json
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from lerobot_rl.cli import guided
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.options import ArmOptions, Model, Tool
from lerobot_rl.robots.setups import Setup
from lerobot_rl.robots.workspace import write_workspace


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(ArmOptions):
    path: Annotated[str, "with robot=, it goes into the set-up unless you name another file"] = "workspace.json"
    overwrite: bool = False
    model: Model = None
    tool: Tool = "tool"


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)
    if options.robot and options.path == Options.path:
        setup = Setup.load(options.robot)
        setup.env["workspace"] = guided.record_workspace(options, options.model, options.tool).tolist()
        setup.save()
        print(f"Saved {setup.path}")
        return
    path = Path(options.path).expanduser()
    if path.exists() and not options.overwrite:
        raise ConfigError(f"{path} exists. Pass another path, or overwrite=true.")
    write_workspace(path, guided.record_workspace(options, options.model, options.tool))
    print(f"Saved. Use it with env.workspace={path}")
