"""The options of runs. Their types, defaults and descriptions here are also the command line's. This needs no torch."""

import dataclasses
import os
import re
from typing import Annotated, Any, ClassVar

from lerobot_rl.collect.grpc.options import LinkOptions
from lerobot_rl.console.options import ConsoleOptions
from lerobot_rl.errors import ConfigError, check_count, check_flag, check_known, check_number
from lerobot_rl.evaluation.protocol import EvalProtocol
from lerobot_rl.media.resize import CropResize
from lerobot_rl.robots.options import Robot
from lerobot_rl.runs.choices import (
    AgentChoice,
    DatasetChoice,
    EnvChoice,
    ExpertOptions,
    SourceChoice,
    TeleopChoice,
)
from lerobot_rl.training.options import HindsightOptions, Schedule, checked_reward

OwnAgent = Annotated[str | None, "package:Class, if the checkpoint is of an agent of your own"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    episodes: int = 50
    videos: Annotated[int | None, "of the first episodes"] = 3
    max_steps: Annotated[int | None, "cut episodes short of the env's own limit"] = None
    num_envs: Annotated[int | None, "by default up to 10 simulators, if that leaves the scores the same"] = None
    parallel: Annotated[bool, "run those envs in processes of their own"] = False
    success_at: Annotated[str, "any: a success at any step counts; last: only one at the episode's last"] = "any"
    stochastic: Annotated[bool, "play the policy as it explores, and not its deterministic actions"] = False
    reference_returns: Annotated[Any, "[random,expert], for a normalised score; by default the dataset's"] = None

    def __post_init__(self) -> None:
        check_count("eval.episodes", self.episodes)
        check_count("eval.videos", self.videos or 0, least=0)
        if self.num_envs is not None:
            check_count("eval.num_envs", self.num_envs)
        check_flag("eval.parallel", self.parallel)
        if self.max_steps is not None:
            check_count("eval.max_steps", self.max_steps)
        object.__setattr__(self, "reference_returns", self.protocol.reference_returns)
        if self.stochastic and self.num_envs is None:  # in a batch, an episode's noise depends on the other envs
            object.__setattr__(self, "num_envs", 1)

    @property
    def protocol(self) -> EvalProtocol:
        return EvalProtocol(self.success_at, self.stochastic, self.reference_returns)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PeriodicScoreOptions(ScoreOptions):
    every: Annotated[int | None, "updates between evaluations; by default there is one, at the end"] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.every is not None:
            check_count("eval.every", self.every)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(ConsoleOptions):
    env: EnvChoice = EnvChoice("so101_lift")
    robot: Robot = None
    source: SourceChoice = SourceChoice("local")
    seed: int = 0
    device: Annotated[str, "or cpu, cuda, cuda:1"] = "auto"
    output_dir: Annotated[str | None, "by default a new folder under runs/"] = None
    classifier: Annotated[str | None, "a reward classifier's folder, to judge episodes by"] = None
    scene: Annotated[
        str | None, "a dataset whose first frames a robot's cameras must match, or off; by default the policy's own"
    ] = None
    task: Annotated[str | None, "a sentence or an id for the episodes; by default the data's, if it has one"] = None

    def __post_init__(self) -> None:
        ConsoleOptions.__post_init__(self)
        if check_count("seed", self.seed, least=0) >= 2**32:
            raise ConfigError(f"seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if isinstance(self.task, str) and re.fullmatch(r"[0-9]{1,18}", self.task):  # a command line has only text
            object.__setattr__(self, "task", int(self.task))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CollectionOptions(RunOptions):
    teleop: TeleopChoice = TeleopChoice("none")
    fps: Annotated[float | None, "steps a second; by default a simulator runs flat out, or at 10 for a person"] = None
    frames: Annotated[str | None, "jpeg or exact, for frames over 128 px; by default jpeg for real cameras only"] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fps is not None:
            check_number("fps", self.fps, above=0)
        check_known([self.frames or "exact"], ("exact", "jpeg"), "Frames cannot be stored as")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalOptions(RunOptions):
    TAKEN_OVER: ClassVar = ("checkpoint", "env", "seed", "eval", "task", "classifier", "until_winner", "frames")
    """By a resumed trial, unless it is told otherwise."""

    checkpoint: Annotated[str | None, "a run's folder or a checkpoint, with its env; or [a,b] for a blind trial"] = None
    policy: Annotated[str | None, "random, to let an arm move without a checkpoint"] = None
    agent: OwnAgent = None
    teleop: TeleopChoice = TeleopChoice("none")  # who judges each episode on an arm, and never drives
    eval: ScoreOptions = ScoreOptions()
    until_winner: Annotated[bool, "end a trial as soon as one checkpoint is shown to be the best"] = False
    resume: Annotated[bool, "continue the trial in output_dir"] = False
    frames: Annotated[str | None, "jpeg or exact, for the frames of a trial's episodes, as in record"] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_known([self.policy or "random"], ["random"], "There is no policy")
        if self.policy and self.checkpoint:
            raise ConfigError("policy=random and checkpoint= are two policies. Leave one out.")
        check_known([self.frames or "exact"], ("exact", "jpeg"), "Frames cannot be stored as")
        paths = self.checkpoints
        if len(paths) == 1:
            object.__setattr__(self, "checkpoint", paths[0])
        for name in ("until_winner", "resume"):
            if check_flag(name, getattr(self, name)) and len(paths) < 2:
                raise ConfigError(f"{name}=true is for a trial of several checkpoints, as in checkpoint=[a,b].")
        if len(paths) > 1 and (self.source.workers or (self.eval.num_envs or 1) > 1):
            raise ConfigError("A trial plays one env, in this process. Leave out source=ray and eval.num_envs.")
        if len(paths) > 1 and self.eval.reference_returns:
            raise ConfigError("A trial counts wins, and has no normalised score. Leave out eval.reference_returns.")

    @property
    def checkpoints(self) -> list[str]:
        return self.paths_in(self.checkpoint)

    @staticmethod
    def paths_in(checkpoint: str | None) -> list[str]:
        """One path, or those in "[a,b]". One that holds a comma is quoted there."""
        if not checkpoint:
            return []
        if not (checkpoint[0] == "[" or "," in checkpoint) or os.path.exists(os.path.expanduser(checkpoint)):  # noqa: PTH110, PTH111 (which do not raise at a long list)
            return [checkpoint]
        found = re.findall(
            r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*?))\s*(?:,|$)""", checkpoint.strip().removeprefix("[").removesuffix("]")
        )
        paths = [path for path in map("".join, found) if path]
        if not paths:
            raise ConfigError(f"checkpoint={checkpoint} names none. For a trial, write checkpoint=[runs/a,runs/b].")
        return paths

    @staticmethod
    def listing(paths: list[str]) -> str:
        """What `paths_in` reads."""
        return "[" + ",".join(f"'{path}'" if '"' in path else f'"{path}"' for path in paths) + "]"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordOptions(ExpertOptions, CollectionOptions):
    episodes: int = 20
    policy: Annotated[str, "expert: the teleoperator if there is one, else the scripted expert; or random"] = "expert"
    checkpoint: Annotated[str | None, "a trained policy instead, which a teleoperator can take over from"] = None
    like: Annotated[str | None, "a dataset: run the arm at its rate, in its units and with its crops"] = None
    agent: OwnAgent = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("episodes", self.episodes)
        check_known([self.policy], ("expert", "random"), "There is no policy")

    @property
    def is_demonstration(self) -> bool:
        return self.policy == "expert" and not self.checkpoint


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(CollectionOptions, Schedule):
    dataset: DatasetChoice = DatasetChoice("so101_lift")
    agent: AgentChoice = AgentChoice("bc")
    init_from: Annotated[str | None, "a run or a checkpoint: its agent is trained further, or is the base"] = None
    validation: Annotated[
        float | None, "the share of episodes held out for a loss; by default the agent's own, if there is no env"
    ] = None
    keep_failures: Annotated[bool, "imitate the episodes that a person judged a failure too"] = False
    keep_idle: Annotated[bool, "imitate the wait at the start of each demonstration too"] = False
    keep_unjudged: Annotated[bool, "learn from demonstrations that nobody has judged, as if unrewarded"] = False
    reward: Annotated[Any, "of data and env alike: success, recorded, or reward.scale= and reward.shift="] = None
    random_warmup: Annotated[bool, "let hardware move at random during warmup_steps"] = False
    resize: Annotated[Any, "[height,width] at which the agent sees frames; by default 96 px if they are large"] = None
    crop: Annotated[Any, "[top,left,height,width] of them that it sees, or per camera: crop.front=[...]"] = None
    capacity: Annotated[int, "steps in replay/"] = 1_000_000
    unfinished: Annotated[
        bool | None, "update between steps, on episodes under way too; by default for a batch or an env with no limit"
    ] = None
    hindsight: HindsightOptions = HindsightOptions()
    eval: PeriodicScoreOptions = PeriodicScoreOptions()
    link: LinkOptions = LinkOptions()
    logger: Annotated[str | None, "tensorboard or wandb"] = None
    compile: Annotated[bool, "torch.compile the losses"] = False
    resume: Annotated[bool, "continue the run in output_dir"] = False
    experiment: Annotated[str | None, "one of ours, one in config_dir, or a .yaml file"] = None
    config_dir: Annotated[str | None, "a folder of your own experiments"] = None

    def __post_init__(self) -> None:
        CollectionOptions.__post_init__(self)
        Schedule.__post_init__(self)
        check_count("capacity", self.capacity)
        check_number("validation", self.validation or 0, least=0, most=0.9)
        for name, value in vars(CropResize.of(self.resize, self.crop)).items():
            object.__setattr__(self, name, value)  # in one spelling, so that a resume can compare them
        for name in ("compile", "resume", "keep_failures", "keep_idle", "keep_unjudged", "random_warmup"):
            check_flag(name, getattr(self, name))
        if self.unfinished is not None:
            check_flag("unfinished", self.unfinished)
        object.__setattr__(self, "reward", checked_reward(self.reward))

    @property
    def leaves_out(self) -> frozenset[str]:
        """As an agent has it."""
        kept = {"failures": self.keep_failures, "idle": self.keep_idle, "unjudged": self.keep_unjudged}
        return frozenset(name for name, is_kept in kept.items() if not is_kept)
