"""The live console around a run: its page, and the run's env with the page's controls in it."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
from torchrl.envs import EnvBase

from lerobot_rl.console.operator_state import OperatorState
from lerobot_rl.console.options import ConsoleOptions
from lerobot_rl.console.wrappers import ConsoleWrapper, Spectator
from lerobot_rl.envs.make import make_teleop
from lerobot_rl.envs.teleop.person import Person
from lerobot_rl.errors import ConfigError, import_extra
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.runs.envs import WATCHABLE_FPS, Envs
from lerobot_rl.runs.options import RunOptions
from lerobot_rl.signals import StopRequest
from lerobot_rl.training.checkpoints import Checkpoint


@contextlib.contextmanager
def open_console(
    options: ConsoleOptions, command: str, teleop: str | None = None, stop: StopRequest | None = None
) -> Iterator[OperatorState | None]:
    """None unless the options, or a browser as the teleoperator, ask for one. Call it before anything is printed."""
    of_env = options.env.settings.get("teleop") if isinstance(options, RunOptions) else None
    if not (options.console or "browser" in (teleop, _name_of(of_env))):
        yield None
        return
    if isinstance(options, RunOptions) and options.source.workers:
        raise ConfigError("The console shows an env in this process, and not Ray's. Leave out one of the two.")
    import_extra("tornado", "console")
    from lerobot_rl.console.live import serving

    with serving(operator_state := OperatorState(command, options.countdown, stop), options):
        yield operator_state


@contextlib.contextmanager
def open_env(envs: Envs, around: dict[str, Any], operator_state: OperatorState | None) -> Iterator[EnvBase]:
    """As `envs.open(**around)`. With the operator state, the env has a pace and a person, even if it had neither."""
    if operator_state is None:
        with envs.open(**around) as env:
            yield env
        return
    if "num_envs" in around:
        raise ConfigError("The console shows one env. Leave out env.num_envs and eval.num_envs.")
    settings = {**envs.choice.settings, **around}
    teleoperator = make_teleop(settings.get("teleop") or "none")
    person = teleoperator if isinstance(teleoperator, Person) else Spectator(teleoperator)
    person.ui, operator_state.teleop = operator_state, _name_of(settings.get("teleop"))
    operator_state.fps, operator_state.drives_throughout = settings.get("fps") or WATCHABLE_FPS, lambda: person.drive
    wrap = functools.partial(_watch, around.get("wrap"), operator_state)
    with (
        contextlib.closing(person),  # also if the env cannot be made
        envs.open(**around | {"fps": operator_state.fps, "wrap": wrap, "teleop": person}) as env,
    ):
        env.gymnasium_env.env.render_scene = env.render
        try:
            yield env
        except BaseException as error:  # told now, since an arm takes seconds to close
            operator_state.fail(error)
            raise


def name_of_policy(checkpoint: Checkpoint | None) -> str:
    return "The policy" if checkpoint else "A random policy"


def correct_in(folder: Path, number: int, success: bool) -> None:
    """Through a buffer of its own, which shares no lock with the one that is being written."""
    ExperienceReplay(folder, read_only=True).edit(number, success=success)


def _watch(wrap: Any, operator_state: OperatorState, env: gymnasium.Env) -> gymnasium.Env:
    return ConsoleWrapper(wrap(env) if wrap else env, operator_state)


def _name_of(teleop: Any) -> str:
    return teleop.get("name", "none") if isinstance(teleop, dict) else teleop or "none"
