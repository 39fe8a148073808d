"""`make_agent`."""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Agent, AgentSpec
from lerobot_rl.agents.contract import TRAINED_ON
from lerobot_rl.agents.crop_resize import frame_policy, resized_view
from lerobot_rl.agents.first_frames import first_frames_of
from lerobot_rl.agents.network_agent import NetworkAgent
from lerobot_rl.agents.registry import BASE, builder_of, is_at_hand, settings_of, takes_base
from lerobot_rl.agents.spaces import Spaces, check_typical_action
from lerobot_rl.agents.tasks import check_tells_tasks_apart, tell_tasks, with_tasks_listed
from lerobot_rl.config.plain import plain
from lerobot_rl.envs.traits import recipe_of
from lerobot_rl.errors import TO_GET_REWARDS, ConfigError, DatasetError, check_keywords, check_known
from lerobot_rl.media.resize import CropResize
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset, for_each_member, members_of
from lerobot_rl.replay.sampling.options import check_device
from lerobot_rl.replay.transformed import sampled_statistics
from lerobot_rl.spec.episode import ACTION, key_name


def make_agent(
    name: str | Callable[..., Agent],
    env: EnvBase | Spaces | None = None,
    dataset: Dataset | None = None,
    *,
    device: str | torch.device = "auto",
    compile: bool = False,
    resize: int | Sequence[int] | None = None,
    crop: Sequence[int] | Mapping[str, Any] | None = None,
    init_from: Agent | None = None,
    leaves_out: Collection[str] = Agent.leaves_out,
    **settings: Any,
) -> Agent:
    """An untrained agent for an env, a dataset, or both, in which case they must fit.

    Args:
        name: One of ours, a registered one, "package:Class", or a subclass of `Agent` itself.
        env: From `make_env`. Its bounds limit the actions; without it, the dataset's range of actions does.
        dataset: Its exact statistics, after its transforms, normalise the agent's inputs.
        device: "auto" is CUDA if there is one.
        compile: Compile the losses, which can take a minute.
        resize: The `[height, width]` at which it learns from frames. It still acts on full-size ones. A dataset that
            is a resized view has the same effect.
        crop: The `[top, left, height, width]` of the frames that it sees, or one for each camera.
        init_from: A trained agent: one of the same kind, whose weights, settings and normalisation it then has, or
            the base policy of an agent that learns on top of one.
        leaves_out: What its views lack, of "failures", "idle" and "unjudged", as an `Agent` has it. `()` keeps all.
        **settings: The agent's own, which `lerobot-rl train agent=NAME --help` lists.

    Example:
        ```python
        demos = lr.load_dataset("so101_lift")
        agent = lr.make_agent("sac", lr.make_env("so101_lift"), demos, n_step=3)
        metrics = agent.update(agent.view(demos).sample(64))
        ```
    """
    check_known(leaves_out, Agent.leaves_out, "An agent cannot leave out")
    if not isinstance(env, EnvBase | Spaces | None) or not isinstance(dataset, Dataset | None):
        raise ConfigError("make_agent takes an env from make_env, and then a dataset from load_dataset.")
    crop_resize = CropResize.of(plain(resize), plain(crop))
    settings = settings_for(name, plain(settings), dataset, init_from)
    if init_from is None:
        agent = build_agent(name, spaces_for(env, dataset, crop_resize), device, settings)
    else:
        spaces = spaces_for(env, dataset, crop_resize or check_agent(init_from).spaces.crop_resize)
        agent = build_from(init_from, name, spaces, device, settings)
    agent.env_recipe = recipe_of(env)
    agent.leaves_out = tuple(leaves_out)
    check_dataset(agent, dataset)
    agent.first_frames = first_frames_of(dataset, agent.spaces) or (init_from or agent).first_frames
    if dataset is not None:
        normalise(agent, dataset, init_from)
    elif isinstance(agent, NetworkAgent) and agent.needs_rewards and not agent.spaces.bounds:
        raise ConfigError(f"'{name}' needs the range of the actions: give the env bounds, or pass a dataset.")
    if compile:
        agent.compile()
    return agent


def settings_for(
    kind: str | Callable[..., Agent], given: Mapping[str, Any], dataset: Dataset | None, source: Agent | None
) -> dict[str, Any]:
    """With the tasks that the agent is to be conditioned on. One that is trained further keeps those it has."""
    settings = dict(given)
    default = next((each.default for each in settings_of(kind) if each.name == "tasks"), False)
    if settings.get("tasks", default) is not None:
        return dict(with_tasks_listed(settings, dataset))
    settings.pop("tasks", None)
    is_trained_further = source is not None and _is_made_by(source, kind)
    if is_trained_further and source and source.agent_spec and source.agent_spec.settings.get("tasks") is not None:
        return settings
    listed = with_tasks_listed(settings | {"tasks": None}, dataset)
    if is_trained_further and listed["tasks"]:
        raise ConfigError(
            "The dataset has several tasks, and the agent in init_from cannot tell them apart. Train a new agent, "
            "choose one task with view(task=…), or blend them with agent.tasks=false."
        )
    return dict(listed)


def normalise(agent: Agent, dataset: Dataset, init_from: Agent | None) -> None:
    """An agent that is trained further keeps the normalisation that its weights were learned with."""
    if init_from is None or not (agent.agent_spec and _is_made_by(init_from, agent.agent_spec.build)):
        learned = for_each_member(dataset, agent.steps_to_learn)
        agent.normalise_by(for_each_member(learned, lambda member: resized_view(agent.spaces, member)))


def build_from(
    source: Agent,
    kind: str | Callable[..., Agent],
    spaces: Spaces,
    device: str | torch.device,
    settings: Mapping[str, Any],
) -> Agent:
    """An agent that goes on from `source`, or has it as its base."""
    same_kind = _is_made_by(source, kind)
    if source.spaces.schema:
        theirs = source.spaces
        if same_kind and not source.needs_rewards:  # imitating new demonstrations is how it learns a new calibration
            theirs = dataclasses.replace(theirs, data_spec=theirs.data_spec.uncalibrated())
        theirs.check_fits(spaces, ("init_from", "this run"), "Use data and an env like those it was trained on.")
        spaces = dataclasses.replace(spaces, data_spec=spaces.data_spec.completed_by(source.spaces.data_spec))
    if same_kind and source.agent_spec:
        settings = {**source.agent_spec.settings, **settings}
        settings |= {BASE: source.agent_spec.settings[BASE]} if takes_base(kind) else {}
    elif takes_base(kind):
        settings = {**settings, BASE: base_for(kind, source)}
    elif not same_kind:
        raise ConfigError(
            f"init_from holds a '{name_of(source)}' agent. Train it further as that, or improve it with agent=residual."
        )
    agent = build_agent(kind, spaces, device, settings)
    try:
        if same_kind and takes_base(kind):
            Agent.start_from(agent, source)  # its own `start_from` expects a base
        else:
            agent.start_from(source)
    except (KeyError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"The weights in init_from do not fit these settings of the agent: {reason:.300}") from error
    return agent


def base_for(kind: str | Callable[..., Agent], source: Agent) -> dict[str, Any] | Agent:
    """The setting `base` of an agent that starts from `source`: a name and settings in JSON, where those suffice."""
    if not (source.agent_spec and is_at_hand(source.agent_spec.name)):
        return source
    if _is_made_by(source, kind):
        return source.agent_spec.settings[BASE]
    try:
        return json.loads(json.dumps({"name": source.agent_spec.name, **source.agent_spec.settings}))
    except (TypeError, ValueError):
        return source


def _is_made_by(agent: Agent, kind: str | Callable[..., Agent]) -> bool:
    builder = builder_of(kind)
    return builder is (agent.agent_spec.build if agent.agent_spec else type(agent))


def spaces_for(env: EnvBase | Spaces | None, dataset: Dataset | None, crop_resize: CropResize) -> Spaces:
    """The env's or else the dataset's. Given both, they must fit."""
    if dataset is not None and not len(dataset):
        raise DatasetError(f"{members_of(dataset)[0].root} has no steps to learn from.")
    recorded = None if dataset is None else Spaces.of_dataset(dataset)
    spaces = Spaces.of_env(env) if isinstance(env, EnvBase) else env or recorded
    if spaces is None:
        raise ConfigError("An agent needs an env or a dataset to take the observations and actions from.")
    if not crop_resize and recorded and recorded.full_size and recorded.full_size == spaces.unframed.cameras:
        crop_resize = recorded.crop_resize
    spaces = spaces.framed(crop_resize) if crop_resize else spaces
    if dataset is None or recorded is None:
        return spaces
    recorded.check_fits(spaces, ("the dataset", "the env"), _how_to_fit(recorded, spaces))
    if spaces.bounds and not recorded.data_spec.shares_units_with(spaces.data_spec):
        actions = sampled_statistics(dataset, [ACTION])[ACTION]
        check_typical_action(actions["mean"], actions["std"], spaces.bounds, "the dataset")
    return dataclasses.replace(spaces, data_spec=spaces.data_spec.completed_by(recorded.data_spec))


def _how_to_fit(recorded: Spaces, env: Spaces) -> str:
    spare = [key_name(key) for key in recorded.observations if key not in env.observations]
    if not spare or env.observations.keys() - recorded.observations.keys():
        return "Use the env it was recorded in, or none (env=none)."
    entries = ", ".join(f"'{name}': None" for name in spare)
    options = " ".join(f"dataset.keys.{name}=null" for name in spare)
    return f"To leave out what the env lacks, load it with keys={{{entries}}}; on the command line, {options}."


def check_dataset(agent: Agent, dataset: Dataset | None) -> None:
    """Refuse data from which this agent would learn nothing, or the wrong thing."""
    if dataset is None:
        return
    for member in members_of(dataset):
        _check_teaches(agent, member)
    check_tells_tasks_apart(agent.policy, dataset)


def _check_teaches(agent: Agent, dataset: ExperienceReplay) -> None:
    if agent.needs_rewards and not dataset.has_rewards:
        raise DatasetError(f"'{name_of(agent)}' learns from rewards, and the dataset has none. {TO_GET_REWARDS}")
    if len(agent.steps_to_learn(dataset)):
        return
    if agent.needs_rewards:
        raise DatasetError(
            f"'{name_of(agent)}' learns from rewards, and nobody has judged any episode of the dataset. "
            "Mark its successes and failures with `edit`, or in `view`."
        )
    raise DatasetError(
        "Every episode of the dataset was judged a failure, so there is nothing to imitate. Correct that with "
        "`edit`, or imitate them all the same with keep_failures=true."
    )


def name_of(agent: Agent) -> str:
    return agent.agent_spec.name if agent.agent_spec else place_of(type(agent))


def place_of(builder: Callable[..., Any]) -> str:
    """Where a class or a function can be imported from, as "package:Class"."""
    return f"{builder.__module__}:{getattr(builder, '__qualname__', type(builder).__qualname__)}"


def build_agent(
    kind: str | Callable[..., Agent], spaces: Spaces, device: str | torch.device, settings: Mapping[str, Any]
) -> Agent:
    if not (isinstance(kind, str) or callable(kind)):
        raise ConfigError(f"An agent is made from its name or its class, not from {type(kind).__name__}.")
    name, builder = (kind, builder_of(kind)) if isinstance(kind, str) else (place_of(kind), kind)
    parameters = settings_of(kind)
    settings = plain(dict(settings))
    check_keywords(settings, parameters, f"The agent '{name}'", "setting")
    if device == "auto":  # the networks are too small to gain from other accelerators than CUDA's
        device = "cuda" if torch.cuda.is_available() else "cpu"
    agent = check_agent(builder(spaces, check_device(device), **settings))
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    simple = {key: value for key, value in defaults.items() if isinstance(value, int | float | str | tuple | None)}
    agent.agent_spec = AgentSpec(name, simple | dict(settings), builder)
    adopt(agent, spaces)
    return agent


def adopt(agent: Agent, spaces: Spaces) -> None:
    """Give an agent that was put together directly, as a `LossAgent` is, its spaces and their crop and resize."""
    agent.spaces = spaces
    setattr(agent.policy, TRAINED_ON, dataclasses.replace(spaces.data_spec, any_calibration=False))
    frame_policy(spaces, agent.policy)
    tell_tasks(agent.policy)


def check_agent(agent: object) -> Agent:
    kind = type(agent).__name__
    if not isinstance(agent, Agent):
        raise ConfigError(f"An agent must be a lerobot_rl.Agent, unlike {kind}. LossAgent wraps a TorchRL loss.")
    if not hasattr(agent, "sampling"):
        raise ConfigError(f"{kind}.__init__ must call super().__init__(spaces, device).")
    if not isinstance(getattr(agent, "policy", None), torch.nn.Module):
        raise ConfigError(f"{kind}.__init__ must set self.policy to a torch module, such as a TensorDictModule.")
    return agent
