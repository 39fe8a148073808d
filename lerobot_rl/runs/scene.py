"""The scene check of a run: where each policy's demonstrations are found, and which envs wait on them."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from torchrl.envs import EnvBase

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.first_frames import as_seen, first_frames_of
from lerobot_rl.config.options import Origin
from lerobot_rl.config.resolve import resolve, settings_in
from lerobot_rl.data.dataset import load_dataset
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.real.reset_phase import announce
from lerobot_rl.envs.real.scene_gate import Expectation, SceneGate
from lerobot_rl.errors import ConfigError, LeRobotRLError
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.robots.scene import FirstFrames, Scene
from lerobot_rl.runs.datasets import local_dataset
from lerobot_rl.runs.folder import CONFIG, DEMONSTRATIONS, read_options
from lerobot_rl.runs.options import RunOptions, TrainOptions
from lerobot_rl.training.checkpoints import Checkpoint

_OFF = ("off", "false", "no", "none")


class SceneCheck:
    """One for all of a run's envs, so that what a person has accepted holds in each."""

    def __init__(self, options: RunOptions, *, in_output_dir: bool) -> None:
        self._is_off = options.scene is not None and str(options.scene).lower() in _OFF
        self._named = options.scene
        self._agents: list[tuple[Agent, FirstFrames]] = []
        folder = Path(options.output_dir).expanduser() if options.output_dir and in_output_dir else None
        self._gate = SceneGate(self._expectations, (folder or durable.cache_folder()) / "scene.png")

    def expect(
        self, agent: Agent, dataset: Dataset | None, checkpoint: durable.PathLike | None, base: Agent | None = None
    ) -> None:
        """`agent` is going to play on a robot. If it has no first frames, they are the first of these that has."""
        if self._is_off or not agent.spaces.cameras:
            return
        named: FirstFrames = {}
        if self._named:
            named = first_frames_of(load_dataset(self._named), agent.spaces, any_source=True)
            if not named:
                cameras = ", ".join(key[-1] for key in agent.spaces.cameras)
                raise ConfigError(f"scene={self._named} has no episode with the policy's cameras: {cameras}.")
        elif not agent.first_frames:
            agent.first_frames = first_frames_of(dataset, agent.spaces) or (base or agent).first_frames
        if checkpoint and not (named or agent.first_frames):
            agent.first_frames = first_frames_of(_trained_on(checkpoint), agent.spaces)
        self._agents.append((agent, named))

    @contextlib.contextmanager
    def guarding(self, env: EnvBase) -> Iterator[None]:
        robot = robot_env_of(env)
        if robot is None:
            yield
            return
        before = robot.before_policy
        robot.before_policy = functools.partial(self._gate.check, robot.rig.cameras)
        try:
            yield
        finally:
            robot.before_policy = before

    def _expectations(self) -> list[Expectation]:
        """Only now has a resumed agent been restored."""
        expectations = []
        for agent, named in self._agents:
            first_frames = named or agent.first_frames
            if first_frames:
                expectations.append(Expectation(Scene(first_frames), functools.partial(as_seen, spaces=agent.spaces)))
        if len(expectations) < len(self._agents):
            announce("The cameras are not checked, as a policy has no demonstrations. scene=DATASET names some.")
        plain = sorted({name for each in expectations for name in each.scene.without_pattern})
        if plain:
            announce(f"The demonstrations show nothing fixed by which to tell a bump of: {', '.join(plain)}.")
        return expectations


def robot_env_of(env: EnvBase) -> RobotEnv | None:
    outermost = None if env.ndim else getattr(env, "gymnasium_env", None)
    innermost = getattr(outermost, "unwrapped", None)
    return innermost if isinstance(innermost, RobotEnv) else None


def _trained_on(checkpoint: durable.PathLike) -> Dataset | None:
    """The dataset that the run around a checkpoint names, if that is still on this machine."""
    with contextlib.suppress(LeRobotRLError):
        run = Checkpoint.find(checkpoint).path.parent.parent
        if (run / DEMONSTRATIONS).is_dir():
            return load_dataset(run / DEMONSTRATIONS)
        saved = read_options(run)["dataset"] if (run / CONFIG).is_file() else {}
        if isinstance(saved.get("path"), str) and Path(saved["path"]).exists():
            return local_dataset(
                resolve(TrainOptions, settings_in(TrainOptions, {"dataset": saved}, Origin.EARLIER_RUN))
            )
    return None
