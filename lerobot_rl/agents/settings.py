"""The settings of our own agents. This needs no torch, so that the command's help can list them."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

from lerobot_rl.errors import ConfigError, check_count, check_flag, check_number

DEFAULT_BACKBONE = "microsoft/resnet-18"
SIMPLEX = 8  # the size of each group in TD-MPC2's latent
_LONGEST_SEQUENCE = 10_000  # of observations or actions; the networks grow with it


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    hidden: Annotated[Sequence[int], "the sizes of the layers"] = (256, 256)
    lr: Annotated[float, "the learning rate"] = 3e-4
    backbone: Annotated[str | bool | None, "for cameras: true for ResNet-18, a Hub name or a folder"] = None
    stages: Annotated[int | None, "keep only the first stages of a ResNet: faster, and sharper for small images"] = None
    freeze: Annotated[bool, "keep the backbone's weights, and its features in the buffer"] = True
    shift: Annotated[int, "pixels by which images are shifted at random, unless the backbone is frozen"] = 4
    keypoints: Annotated[int, "that each camera's CNN learns to locate; 0 for a plain CNN"] = 0
    history: Annotated[int, "of the latest observations that it sees"] = 1
    tasks: Annotated[Any, "that it is conditioned on: a list, or false; by default the data's, if several"] = None
    flatten: Annotated[bool, "give stacked, grey and depth frames no CNN, as if they were state"] = False
    bfloat16: Annotated[bool, "for the large products of updates, on a CPU that has it natively"] = True

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, Sequence):
            raise ConfigError(f"hidden must be a list of layer sizes, not {self.hidden!r}.")
        for size in self.hidden:
            check_count("hidden", size)
        check_number("lr", self.lr, above=0)
        check_count("shift", self.shift, least=0)
        check_count("keypoints", self.keypoints, least=0)
        check_count("history", self.history, most=_LONGEST_SEQUENCE)
        self._check_tasks()
        if self.stages is not None:
            check_count("stages", self.stages)
        if not isinstance(self.backbone, str | bool | None):
            raise ConfigError(f"backbone must be a Hub name, a folder, or true for {DEFAULT_BACKBONE}.")
        for field in dataclasses.fields(self):
            if isinstance(field.default, bool):
                check_flag(field.name, getattr(self, field.name))

    def _check_tasks(self) -> None:
        """`make_agent` has listed the dataset's by now."""
        tasks = self.tasks or ()
        is_list = isinstance(tasks, list | tuple) and all(type(task) in (str, int) and task != "" for task in tasks)
        if not is_list or len(set(tasks)) < len(tasks):
            raise ConfigError(f"tasks must be true, or a list of different sentences or ids; not {self.tasks!r:.200}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CloningSettings(Settings):
    lr: Annotated[float, "the learning rate"] = 1e-3
    chunk: Annotated[int, "actions that are predicted at once, and played before the next prediction"] = 1
    decay_steps: Annotated[
        int | None, "updates over which the learning rate falls to 0; if left out, offline_steps"
    ] = None
    recolour: Annotated[float, "how strongly the frames' colours are changed at random in training; try 0.3"] = 0.0
    state_noise: Annotated[float, "added to the state in training, in its standard deviations"] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("chunk", self.chunk, most=_LONGEST_SEQUENCE)
        for name in ("recolour", "state_noise"):
            check_number(name, getattr(self, name), least=0)
        if self.recolour and self.backbone and self.freeze:
            raise ConfigError("A frozen backbone's features are computed once, so recolour needs freeze=false.")
        check_count("decay_steps", self.decay_steps or 0, least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowSettings(CloningSettings):
    hidden: Annotated[Sequence[int], "the sizes of the residual blocks"] = (256, 256, 256)
    lr: Annotated[float, "the learning rate"] = 2e-3
    keypoints: Annotated[int, "that each camera's CNN learns to locate; 0 for a plain CNN"] = 16
    chunk: Annotated[int, "actions that are predicted at once"] = 16
    play: Annotated[int | None, "how many of those are played before the next plan; by default half"] = None
    relative: Annotated[bool | None, "learn actions less the state's first entries; a run does, for joint goals"] = None
    angles: Annotated[Sequence[int], "the state's entries that are angles in radians, and wrap around"] = ()
    flow_steps: Annotated[int, "Euler steps from noise to a chunk"] = 8
    draws: Annotated[int | None, "of noise for each sample in a batch; 1, but a run takes 4 with cameras"] = None
    weight_decay: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden:
            raise ConfigError("hidden must have at least one size.")
        object.__setattr__(self, "relative", self.relative is not None and check_flag("relative", self.relative))
        check_count("flow_steps", self.flow_steps)
        check_count("draws", 1 if self.draws is None else self.draws)
        if self.play is not None and check_count("play", self.play) > self.chunk:
            raise ConfigError(f"play is {self.play}, but a chunk has only {self.chunk} actions.")
        if not isinstance(self.angles, Sequence):
            raise ConfigError(f"angles must be a list of the state's entries, not {self.angles!r}.")
        object.__setattr__(self, "angles", tuple(sorted({check_count("angles", each, 0) for each in self.angles})))
        check_number("weight_decay", self.weight_decay, least=0)

    @property
    def played(self) -> int:
        return self.play or max(self.chunk // 2, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LeRobotSettings:
    path: Annotated[str, "the folder with the policy's config.json, or a policy file"]
    identity: Annotated[str | None, "the digest of its weights"] = None
    stores_proposals: Annotated[bool, "as a base; else it is an ACT that is run over each stored step"] = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueSettings(Settings):
    discount: float = 0.97
    tau: Annotated[float, "how fast the target networks follow"] = 0.005
    critics: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("discount", self.discount, least=0, most=1)
        check_number("tau", self.tau, above=0, most=1)
        check_count("critics", self.critics)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACSettings(ValueSettings):
    target_critics: Annotated[int, "the size of the random subset whose minimum is the target"] = 2
    layer_norm: bool = True
    actor_every: Annotated[int, "critic updates per actor update"] = 2
    n_step: Annotated[int, "steps of reward before bootstrapping"] = 1
    temperature: Annotated[float, "at first; it is learned"] = 0.01
    target_entropy: Annotated[float | None, "by default minus half the number of actions"] = None
    entropy_backup: Annotated[bool, "true suits dense rewards"] = False
    imitation: Annotated[float, "how hard the actor is pulled toward the dataset's and the interventions' actions"] = (
        0.0
    )
    discrete_gripper: Annotated[bool, "choose the last action from its lowest, middle and highest value"] = False
    gripper_penalty: Annotated[float, "then, for each command but the middle one"] = -0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("target_critics", "actor_every", "n_step"):
            check_count(name, getattr(self, name))
        if self.target_critics > self.critics:
            raise ConfigError(f"target_critics, {self.target_critics}, are drawn from only {self.critics} critics.")
        check_number("temperature", self.temperature, above=0)
        check_number("target_entropy", self.target_entropy or 0)
        check_number("imitation", self.imitation, least=0)
        check_number("gripper_penalty", self.gripper_penalty, most=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQLSettings(ValueSettings):
    n_step: Annotated[int, "steps of reward before bootstrapping"] = 1
    expectile: float = 0.7
    beta: Annotated[float, "actions are weighted by exp(beta * advantage), so small rewards need a large one"] = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("n_step", self.n_step)
        check_number("expectile", self.expectile, above=0, most=1)
        check_number("beta", self.beta, least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReBRACSettings(ValueSettings):
    hidden: Annotated[Sequence[int], "the sizes of the layers"] = (256, 256, 256)
    discount: float = 0.99
    n_step: Annotated[int, "steps of reward before bootstrapping"] = 1
    layer_norm: Annotated[bool, "in the critics"] = True
    actor_bc_coef: Annotated[float, "how hard the actor is pulled toward the recorded action"] = 0.1
    critic_bc_coef: Annotated[float, "the same penalty on the target's next action, in units of reward"] = 0.01
    alpha: Annotated[float | None, "use TD3+BC's actor loss with this weight on Q, and no actor_bc_coef"] = None
    policy_noise: Annotated[float, "added to the target's next action, where actions are within ±1"] = 0.2
    noise_clip: Annotated[float, "the most of that noise"] = 0.5
    exploration_noise: Annotated[float, "added to the actions that it collects"] = 0.1
    actor_every: Annotated[int, "critic updates per update of the actor and the targets"] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("n_step", self.n_step, most=_LONGEST_SEQUENCE)
        check_count("actor_every", self.actor_every)
        for name in ("actor_bc_coef", "critic_bc_coef", "policy_noise", "noise_clip", "exploration_noise"):
            check_number(name, getattr(self, name), least=0)
        if self.alpha is not None:
            check_number("alpha", self.alpha, least=0)
        if self.alpha is not None and self.actor_bc_coef != ReBRACSettings.actor_bc_coef:
            raise ConfigError("With alpha, the actor's loss is TD3+BC's, which has no actor_bc_coef. Give only one.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3BCSettings(ReBRACSettings):
    hidden: Annotated[Sequence[int], "the sizes of the layers"] = (256, 256)
    layer_norm: Annotated[bool, "in the critics"] = False
    critic_bc_coef: Annotated[float, "ReBRAC's penalty on the target's next action, in units of reward"] = 0.0
    alpha: Annotated[float | None, "the weight of the normalised Q against behaviour cloning"] = 2.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalQLSettings(SACSettings):
    discount: float = 0.99
    layer_norm: bool = False
    actor_every: Annotated[int, "critic updates per actor update"] = 1
    actor_lr: Annotated[float, "the actor's and the temperature's learning rate"] = 1e-4
    temperature: Annotated[float, "at first; it is learned"] = 1.0
    target_entropy: Annotated[float | None, "by default minus the number of actions"] = None
    min_q_weight: Annotated[float, "of the conservative penalty"] = 5.0
    n_actions: Annotated[int, "that the penalty draws from each of its three proposals"] = 10
    max_target_backup: Annotated[bool, "back up the best of n_actions next actions"] = True
    calibrate: Annotated[bool, "push no value below the recorded return; false gives CQL"] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("actor_lr", self.actor_lr, above=0)
        check_number("min_q_weight", self.min_q_weight, least=0)
        check_count("n_actions", self.n_actions, most=_LONGEST_SEQUENCE)
        if self.discrete_gripper:
            raise ConfigError("The conservative penalty does not cover a discrete_gripper. Only 'sac' has one.")
        if self.calibrate and self.discount == 1:
            raise ConfigError("calibrate continues returns past a time limit, which needs a discount below 1.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CQLSettings(CalQLSettings):
    max_target_backup: Annotated[bool, "back up the best of n_actions next actions"] = False
    calibrate: Annotated[bool, "push no value below the recorded return; true gives Cal-QL"] = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class FQLSettings(ValueSettings):
    hidden: Annotated[Sequence[int], "the sizes of the layers"] = (256, 256, 256)
    discount: Annotated[float, "for each step, and not each chunk"] = 0.99
    chunk: Annotated[int, "actions that are scored as one, and played before the next plan; 1 for plain FQL"] = 5
    alpha: Annotated[float, "how hard the one-step policy is pulled toward the flow that imitates the data"] = 10.0
    normalize_q_loss: Annotated[bool, "divide Q by its mean size, so that alpha suits any scale of reward"] = True
    q_agg: Annotated[str, "of the target critics: mean or min"] = "mean"
    flow_steps: Annotated[int, "Euler steps from noise to a chunk"] = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("chunk", self.chunk, most=_LONGEST_SEQUENCE)
        check_count("flow_steps", self.flow_steps)
        check_number("alpha", self.alpha, least=0)
        if self.q_agg not in ("mean", "min"):
            raise ConfigError(f"q_agg must be mean or min, not {self.q_agg!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TDMPC2Settings(ValueSettings):
    tau: float = 0.01
    critics: int = 5
    latent: int = 64
    horizon: Annotated[int, "of the windows, and of the plans"] = 3
    samples: Annotated[int, "plans in each of the planner's iterations"] = 256
    iterations: int = 4
    alpha: Annotated[float, "of the priorities"] = 0.6
    beta: Annotated[float, "of their importance weights"] = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in (("critics", 2), ("latent", SIMPLEX), ("horizon", 1), ("samples", 16), ("iterations", 1)):
            check_count(name, getattr(self, name), least=least)
        if self.latent % SIMPLEX:
            raise ConfigError(f"latent must be a multiple of {SIMPLEX}, not {self.latent}.")
        check_number("alpha", self.alpha, least=0)
        check_number("beta", self.beta, least=0)
