"""A run's prior data."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path

from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.collect.demonstrations import ScriptedOperator, record
from lerobot_rl.data.dataset import load_dataset
from lerobot_rl.data.locate import BUNDLED
from lerobot_rl.envs.registry import spec_of
from lerobot_rl.envs.traits import step_limit
from lerobot_rl.errors import ConfigError, DatasetError, check_count
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.leaving_out import count_steps
from lerobot_rl.replay.mix import Dataset, Mix, for_each_member, members_of
from lerobot_rl.replay.sampling.transforms import fresh_seed
from lerobot_rl.runs.choices import DatasetChoice, DatasetOptions, ScriptedOptions
from lerobot_rl.runs.envs import Envs
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.episode import FRAME_ID
from lerobot_rl.store.episode_store import UNLIMITED
from lerobot_rl.training.reward import load_classifier
from lerobot_rl.training.reward_convention import with_reward
from lerobot_rl.training.validation import hold_out

log = logging.getLogger(__name__)


def with_absolute_path(dataset: DatasetChoice) -> DatasetChoice:
    """So that the run resumes from any working directory."""
    path = dataset.settings.get("path")
    if isinstance(path, str | Path) and path and (local := Path(path).expanduser()).exists():
        return dataset.with_settings({"path": str(local.absolute())})
    return dataset


def load_prior(options: TrainOptions, given: Dataset | None) -> Dataset | None:
    """None if there is none, or if it is yet to be scripted."""
    if given is not None:
        for member in members_of(given):
            member.store.check_integrity()
        return _without_idle_members(given) if isinstance(given, Mix) else given
    dataset = options.dataset.options
    if dataset.path:
        return _load(dataset.path, dataset, options.device)
    name = str(options.dataset.name)
    if name not in BUNDLED:
        return None
    spec = spec_of(options.env.name)
    fits = options.env.name is None or (spec is not None and spec.demonstrations == name)
    if fits and not options.env.settings.get("cameras"):
        episodes = range(check_count("dataset.count", dataset.count)) if dataset.episodes is None else dataset.episodes
        return _load(BUNDLED[name], dataclasses.replace(dataset, episodes=episodes), options.device)
    if not options.online_steps:
        raise ConfigError(
            f"The bundled dataset is for {name} without cameras. For this env, pass dataset.path=FILE, "
            "dataset=scripted, or online_steps=N with agent=sac."
        )
    return None


def _without_idle_members(mix: Mix) -> Dataset:
    """Those that have no share or no step."""
    drawn = [
        (member, share) for member, share in zip(members_of(mix), mix.shares, strict=True) if share and len(member)
    ]
    if not drawn:
        raise DatasetError("No member of the Mix that has a share has steps to learn from.")
    members, shares = zip(*drawn, strict=True)
    return Mix(members, shares, batch_size=mix.batch_size)


def local_dataset(options: TrainOptions) -> ExperienceReplay | None:
    """The prior data, if this machine has it. An actor's need not."""
    dataset = options.dataset.options
    if not dataset.path:
        return None
    with contextlib.suppress(DatasetError):
        return load_dataset(dataset.path, dataset.root, **dataset.for_loading())
    return None


def prepare_demonstrations(
    options: TrainOptions, envs: Envs, stack: contextlib.ExitStack
) -> Callable[[Path], ExperienceReplay]:
    """What records the scripted demonstrations that a folder still lacks. Whatever can be refused is refused now."""
    dataset = ScriptedOptions(**options.dataset.settings)
    count, seed = check_count("dataset.count", dataset.count), check_count("dataset.seed", dataset.seed, least=0)
    env = stack.enter_context(contextlib.closing(envs.make()))
    operator = ScriptedOperator(str(options.env.name), env, noise=dataset.noise, misjudge=dataset.misjudge)

    def demonstrate(folder: Path) -> ExperienceReplay:
        with ExperienceReplay(folder, UNLIMITED) as replay:
            record(env, operator, replay, count - replay.num_episodes, seed, StopRequest(), options.task)
        return _load(folder, dataset, options.device)

    return demonstrate


def for_the_run(prior: Dataset, options: TrainOptions) -> Dataset:
    """Views with the run's rewards, whose draws follow from their own seeds or else from the run's."""

    def view_of(member: ExperienceReplay) -> ExperienceReplay:
        seed = fresh_seed()
        own = member.sampling.get("seed")
        return with_reward(member.view(seed=seed if own is None else own), options.reward, "the dataset")

    return for_each_member(prior, view_of)


def steps_to_learn(agent: Agent, prior: Dataset) -> Dataset:
    return for_each_member(prior, lambda member: _steps_to_learn(agent, member))


def _steps_to_learn(agent: Agent, prior: ExperienceReplay) -> ExperienceReplay:
    """Less what the agent leaves out, of which the user is told."""
    kept = agent.steps_to_learn(prior)
    numbers = kept.episode_numbers()
    if episodes := prior.num_episodes - len(numbers):
        why, option = ("nobody has judged", "unjudged") if agent.needs_rewards else ("were judged failures", "failures")
        print(f"Leaving out {episodes:,} episodes that {why}; keep_{option}=true keeps them.", flush=True)
    idle = count_steps(prior, numbers) - len(kept)
    if idle:
        print(f"Leaving out {idle:,} idle steps at the starts of episodes; keep_idle=true keeps them.", flush=True)
    return kept


def split(options: TrainOptions, agent: Agent, prior: Dataset, *, has_env: bool) -> tuple[Dataset, Dataset | None]:
    """The episodes to learn from, and any that are held out."""
    share = options.validation
    most = max(member.num_episodes for member in members_of(prior))
    if share is None and not has_env and most * agent.validation_share >= 1:
        share = agent.validation_share
    return hold_out(prior, share) if share else (prior, None)


def warn_of_short_episodes(env: EnvBase, prior: Dataset) -> None:
    """A policy that is as slow as its demonstrations would be cut off before it succeeds."""
    limit = step_limit(env)
    if limit and (longest := int(prior.statistics([FRAME_ID])[(*FRAME_ID, "max")]) + 1) > limit:
        log.warning("The env ends its episodes after %d steps, but the demonstrations take up to %d.", limit, longest)


def _load(path: str | Path, dataset: DatasetOptions, device: str) -> ExperienceReplay:
    loaded = load_dataset(path, dataset.root, **dataset.for_loading())
    loaded.store.check_integrity()
    if dataset.relabel:
        load_classifier(dataset.relabel, device=device).relabel(loaded)
    return loaded
