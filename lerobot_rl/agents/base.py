"""`Agent`: all that the learner loop, checkpoints, actors and Ray workers know of an agent."""

import abc
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, Unpack

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.contract import history_of
from lerobot_rl.agents.crop_resize import resized_view
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.tasks import numbering_for
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.leaving_out import leaving_out
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.replay.sampling.options import SampleOptions
from lerobot_rl.spec.episode import Key

Metrics = dict[str, torch.Tensor]


class AgentSpec(NamedTuple):
    """How an agent was made, and so how to make it again."""

    name: str
    settings: dict[str, Any]
    build: Callable[..., "Agent"]


class Agent(abc.ABC):
    """A policy, and the way to improve it from batches.

    A subclass takes `spaces`, `device` and then its settings as keywords with defaults. It sets `policy`, a module from
    a step's TensorDict to that with an `action`, and defines `update`. Every attribute that is a module, an optimiser,
    a list of those, a tensor or a number is saved in checkpoints and restored on a resume.

    Attributes:
        spaces: `observations` and `action`, each with a `shape` and a `dtype`, and the action's `bounds` or `choices`.
        sampling: The options of `ExperienceReplay.view` with which batches should be sampled, such as `n_step`.
        needs_rewards: False for an agent that only imitates.
        leaves_out: What its views lack. One that imitates leaves out the "failures" that a person judged, and the
            "idle" start of each episode. Any other leaves out "unjudged" demonstrations, whose reward is not known.
        follows_schedule: The settings among its `defaults` that depend on a run's length, and not on its weights.
            A resumed run may change them, and `init_from` does not pass them on.
        validation_share: Of the episodes, which a run holds out by default if no env scores it.

    Args:
        spaces: Of the env or the dataset. `make_agent` and `train` pass them.
        device: Where the networks are to be.

    Example:
        ```python
        import torch
        from tensordict.nn import TensorDictModule

        class Linear(lr.Agent):
            needs_rewards = False

            def __init__(self, spaces, device):
                super().__init__(spaces, device)
                state = ("observation", "state")
                layer = torch.nn.Linear(spaces.observations[state].shape[0], spaces.action.shape[0], device=device)
                self.policy = TensorDictModule(layer, [state], ["action"])
                self.optimiser = torch.optim.Adam(layer.parameters())

            def update(self, batch):
                loss = (self.policy(batch.exclude("action"))["action"] - batch["action"]).square().mean()
                self.optimiser.zero_grad()
                loss.backward()
                self.optimiser.step()
                return {"loss": loss}

        demos = lr.load_dataset("so101_lift")
        agent = lr.make_agent(Linear, dataset=demos, device="cpu")
        agent.update(agent.view(demos).sample(64))
        ```
    """

    needs_rewards = True
    leaves_out: Collection[str] = ("failures", "idle", "unjudged")
    follows_schedule: Collection[str] = ()
    validation_share = 0.0
    policy: nn.Module

    agent_spec: AgentSpec | None = None  # unless it was constructed directly
    first_frames: Mapping[str, Any] = {}  # by camera, of a robot's demonstrations
    env_recipe: dict[str, Any] | None = None  # of the env that it was made for, where that is known

    def __init__(self, spaces: Spaces, device: str | torch.device = "cpu") -> None:
        self.spaces = spaces
        self.device = torch.device(device)
        self.sampling = SampleOptions()

    @classmethod
    def defaults(cls, spaces: Spaces, schedule: Any) -> dict[str, Any]:
        """What a training run takes for the options that the user left alone: "batch_size", and "agent.SETTING".

        `schedule` has the run's `offline_steps`, `online_steps`, `warmup_steps` and `replay_ratio`.

        Args:
            spaces: The run's observations and action.
            schedule: The run's length and pace.

        Example:
            ```python
            class SmallBatches(lr.Agent):
                @classmethod
                def defaults(cls, spaces, schedule):
                    return {"batch_size": 32, "agent.decay_steps": schedule.offline_steps}
            ```
        """
        return {}

    @abc.abstractmethod
    def update(self, batch: TensorDictBase) -> Mapping[str, Any]:
        """Learn from one batch, and return metrics.

        Args:
            batch: From a `view`. Setting its `td_error` updates its priorities. Ours also apply `priority_weight`.

        Example:
            ```python
            demos = lr.load_dataset("so101_lift")
            agent = lr.make_agent("iql", dataset=demos)
            print(agent.update(agent.view(demos).sample(64)))
            ```
        """

    def q(self, batch: TensorDictBase) -> torch.Tensor:
        """The critics' mean estimate of the return after each step's recorded action, as `[*batch.shape, 1]`.

        For `fql` that action is the recorded chunk, and for `residual` the recorded correction. SAC's discrete gripper
        does not count.

        Args:
            batch: From a `view`.

        Example:
            ```python
            demos = lr.load_dataset("so101_lift")
            agent = lr.make_agent("iql", dataset=demos)
            print(agent.q(agent.view(demos)[:5]))
            ```
        """
        raise ConfigError(f"{type(self).__name__} has no critics, so it has no action values.")

    def value(self, batch: TensorDictBase) -> torch.Tensor:
        """The critics' estimate of the return from each step's observation, with the policy's deterministic action.

        `iql` gives its V network's, and `tdmpc2` uses its prior's mean action.

        Args:
            batch: From a `view`.

        Example:
            ```python
            demos = lr.load_dataset("so101_lift")
            agent = lr.make_agent("iql", dataset=demos)
            steps = agent.view(demos)[:5]
            advantage = agent.q(steps) - agent.value(steps)
            ```
        """
        raise ConfigError(f"{type(self).__name__} has no critics, so it has no values.")

    def view(self, replay: ExperienceReplay, **options: Unpack[SampleOptions]) -> ExperienceReplay:
        """A view of a buffer whose batches suit this agent, without what it `leaves_out`.

        Args:
            replay: A buffer or a view.
            **options: Sampling options, which override the agent's `sampling`.

        Example:
            ```python
            demos = lr.load_dataset("so101_lift")
            agent = lr.make_agent("sac", dataset=demos, n_step=3)
            batch = agent.view(demos).sample(64)
            ```
        """
        steps = resized_view(self.spaces, self.steps_to_learn(replay))
        return steps.view(**(self._policy_needs(replay) | self.sampling | options))

    def steps_to_learn(self, replay: ExperienceReplay) -> ExperienceReplay:
        """A buffer less what the agent `leaves_out`."""
        concerns_it = ("unjudged",) if self.needs_rewards else ("failures", "idle")
        return leaving_out(replay, [name for name in concerns_it if name in self.leaves_out])

    def chosen_settings(self) -> dict[str, Any]:
        """Those that it took from its data, and that a person should know. A run prints and saves them.

        Example:
            ```python
            demos = lr.load_dataset("so101_lift")
            agent = lr.make_agent("bc", dataset=demos)
            print(agent.chosen_settings())
            ```
        """
        return {}

    def _with_features_for(
        self, keys: Collection[Key], replay: ExperienceReplay, options: SampleOptions
    ) -> SampleOptions:
        """The options of a view that samples no frames that features stand for, unless a transform may want them."""
        if replay.has_transforms or options.get("transform") or not keys:
            return options
        excluded = options.get("exclude") or replay.sampling.get("exclude") or ()
        return options | SampleOptions(exclude=[*excluded, *keys])

    def _policy_needs(self, replay: Dataset) -> SampleOptions:
        """The options with which a batch has a step as the policy is given it."""
        stacking = SampleOptions(frame_stack=length) if (length := history_of(self.policy)) else SampleOptions()
        return stacking | numbering_for(self.policy, replay)

    def normalise_by(self, dataset: Dataset) -> None:  # noqa: B027 (optional)
        """Called once with the prior data, if there is any, before the first update.

        Keep the statistics in `policy`, since remote actors get only that.

        Args:
            dataset: A buffer, a view or a `Mix`.

        Example:
            ```python
            agent = lr.make_agent("bc", lr.make_env("so101_lift"))
            agent.normalise_by(lr.load_dataset("so101_lift"))
            ```
        """

    def start_from(self, other: "Agent") -> None:
        """Called once for `init_from`: take a trained agent's weights and normalisation, but not its optimisers.

        Args:
            other: The trained agent.

        Example:
            ```python
            demos = lr.load_dataset("so101_lift")
            agent = lr.make_agent("bc", dataset=demos)
            lr.make_agent("bc", dataset=demos).start_from(agent)
            ```
        """
        own, theirs = self.state_dict(), other.state_dict()
        modules = [name for name, part in own.items() if isinstance(part, dict) and "param_groups" not in part]
        unset = [name for name in theirs if name not in own and getattr(self, name, False) is None]
        self.load_state_dict(own | {name: theirs[name] for name in modules + unset})

    def compile(self) -> None:
        """Speed up `update` with `torch.compile`.

        Example:
            ```python
            demos = lr.load_dataset("so101_lift")
            agent = lr.make_agent("bc", dataset=demos)
            agent.compile()  # the first update then takes up to a minute
            ```
        """
        self.update = torch.compile(self.update)  # type: ignore[method-assign]

    def state_dict(self) -> dict[str, Any]:
        """Everything that changes as the agent learns, with the policy's part under "policy"."""
        return {name: part.state_dict() for name, part in _parts_of(self)} | _values_of(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore everything, optimisers included.

        Args:
            state: From `state_dict` of an agent with the same settings.

        Example:
            ```python
            demos = lr.load_dataset("so101_lift")
            agent = lr.make_agent("bc", dataset=demos)
            lr.make_agent("bc", dataset=demos).load_state_dict(agent.state_dict())
            ```
        """
        for name, part in _parts_of(self):
            part.load_state_dict(state[name])
        for name, value in _values_of(self).items():
            if isinstance(value, torch.Tensor):
                value.detach().copy_(state[name])  # in place, since an optimiser may hold it
            else:
                setattr(self, name, state[name])
        for name, value in state.items():  # those that had no value yet
            if isinstance(value, torch.Tensor | int | float) and getattr(self, name, None) is None:
                setattr(self, name, value.to(self.device, copy=True) if isinstance(value, torch.Tensor) else value)


def _parts_of(agent: Agent) -> Iterator[tuple[str, Any]]:
    for name, value in vars(agent).items():
        if _has_state(value):
            yield name, value
        elif isinstance(value, list | tuple | dict) and value is not agent.sampling:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", item) for key, item in items if _has_state(item))


def _values_of(agent: Agent) -> dict[str, Any]:
    return {name: value for name, value in vars(agent).items() if isinstance(value, torch.Tensor | int | float)}


def _has_state(value: object) -> bool:
    return hasattr(value, "load_state_dict") and not isinstance(value, type)
