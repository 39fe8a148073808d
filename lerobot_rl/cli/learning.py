"""Puts a training run together from its options."""

import contextlib
import dataclasses
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.registry import make_agent
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.cli import runs, scoring, sources, workers, wrappers
from lerobot_rl.collect.demonstrations import ScriptedOperator, record
from lerobot_rl.data.dataset import load_dataset
from lerobot_rl.data.locate import BUNDLED
from lerobot_rl.data.options import IMPORT_OPTIONS
from lerobot_rl.episode import ACTION
from lerobot_rl.errors import ConfigError, StorageError, check_count
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.disk.layout import UNLIMITED
from lerobot_rl.signals import StopRequest
from lerobot_rl.training.checkpoints import Checkpoint, Recipe
from lerobot_rl.training.learner import Learner
from lerobot_rl.training.loggers import check_logger, open_logger
from lerobot_rl.training.metrics import MetricsLog
from lerobot_rl.training.reward import load_classifier
from lerobot_rl.training.schedule import Schedule

Prepare = Callable[[dict[str, Any], Agent, StopRequest, contextlib.ExitStack], sources.Start]


def train(config: dict[str, Any], command: str = "train", prepare: Prepare = sources.prepare_source) -> None:
    torch.manual_seed(scoring.check_seed(config))
    check_logger(config["logger"])
    workers.check(config)
    origin = _origin_of_data(config)
    schedule = _schedule(config, has_data=origin is not None)
    prior = _load(origin, config) if origin and origin != "scripted" else None
    with contextlib.ExitStack() as stack:
        env = spaces = None
        if command == "learner" and config["env"]["id"] == "robot":
            spaces = _spaces_of_absent_arm(prior)
        elif config["env"]["id"]:
            learned = wrappers.rewarded_by(wrappers.load_reward(config)) if config["env"]["id"] == "robot" else {}
            env = spaces = stack.enter_context(contextlib.closing(scoring.open_eval_env(config, **learned)))
        settings = dict(config["agent"])
        name = settings.pop("name")
        agent = make_agent(name, spaces, prior, device=config["device"], compile=config["compile"], **settings)
        if schedule.online_steps and not agent.needs_rewards:
            raise ConfigError(f"'{name}' only imitates, so it cannot learn online. Try agent=sac.")
        demonstrate = _prepare_demonstrations(config, stack) if origin == "scripted" else None
        stop = StopRequest()
        start_source = prepare(config, agent, stop, stack) if schedule.online_steps else None

        # Only now that everything has been checked is anything written.
        folder = stack.enter_context(runs.claim(config, command))
        resumed = Checkpoint.find(folder) if _has_begun(folder) else None
        if demonstrate:
            agent.normalise_by(prior := demonstrate(folder / "demonstrations"))
        replay = source = None
        if start_source:
            replay = stack.enter_context(_open_replay(folder / "replay", config["capacity"], resumed))
            source = start_source(replay)

        def evaluate(checkpoint: Checkpoint, last: bool) -> dict[str, float]:
            # The weights are read back, so the score is that of the file.
            policy = scoring.load_policy(checkpoint, env, config["device"])
            return scoring.score(env, policy, checkpoint, config, folder, last=last)

        learner = Learner(
            agent,
            Recipe(config["agent"], None if spaces is None else config["env"]),
            schedule,
            MetricsLog(
                folder, stack.enter_context(open_logger(config["logger"], folder, runs.without_secrets(config)))
            ),
            folder,
            prior=prior,
            replay=replay,
            source=source,
            evaluate=None if env is None else evaluate,
        )
        if resumed:
            learner.restore(resumed)
        runs.save_config(config, folder)  # as a resume may have changed it
        _announce(config, schedule, prior, learner)
        try:
            with stop:
                checkpoint = learner.run(stop)
        finally:
            if stop:
                print(f"To continue, run the command with {shlex.quote(f'output_dir={folder}')} resume=true")
    if stop:
        raise KeyboardInterrupt
    if env is None:
        print(f"Policy:  {checkpoint.path}")


def _origin_of_data(config: dict[str, Any]) -> str | Path | None:
    """A path or address, "scripted", or None. A local path is made absolute, so that the run resumes from anywhere."""
    dataset = config["dataset"]
    if dataset["path"]:
        if (path := Path(dataset["path"]).expanduser()).exists():
            dataset["path"] = str(path.absolute())
            return path
        return dataset["path"]
    if dataset["name"] == "so101_lift":
        elsewhere = config["env"]["id"] not in ("so101_lift", None) or config["env"].get("cameras")
        if elsewhere and not config["online_steps"]:
            raise ConfigError(
                "The bundled dataset is for so101_lift without cameras. For this env, pass dataset.path=FILE, "
                "dataset=scripted, or online_steps=N with agent=sac."
            )
        return None if elsewhere else BUNDLED["so101_lift"]
    return "scripted" if dataset["name"] == "scripted" else None


def _schedule(config: dict[str, Any], has_data: bool) -> Schedule:
    check_count("capacity", config["capacity"])
    given = {field.name: config[field.name] for field in dataclasses.fields(Schedule) if field.name in config}
    return Schedule(**(given if has_data else given | {"offline_steps": 0}), eval_every=config["eval"]["every"])


def _load(path: str | Path, config: dict[str, Any]) -> ExperienceReplay:
    known = IMPORT_OPTIONS | {"root", "sha256"}
    options = {name: value for name, value in config["dataset"].items() if name in known}
    if path is BUNDLED["so101_lift"] and options["episodes"] is None:
        options["episodes"] = range(check_count("dataset.count", config["dataset"]["count"]))
    dataset = load_dataset(path, **options)
    if classifier := config["dataset"].get("relabel"):
        load_classifier(classifier, device=config["device"]).relabel(dataset)
    return dataset


def _spaces_of_absent_arm(prior: ExperienceReplay | None) -> Spaces:
    """The arm is the actor's, so a learner goes by the demonstrations. An arm's actions are always within ±1."""
    if prior is None or not len(prior):
        raise ConfigError("A learner for env=robot needs demonstrations, as dataset.path=FOLDER.")
    spaces = Spaces.of_dataset(prior)
    (size,) = spaces.schema[ACTION].shape
    return dataclasses.replace(spaces, bounds=([-1.0] * size, [1.0] * size))


def _prepare_demonstrations(config: dict[str, Any], stack: contextlib.ExitStack) -> Callable[[Path], ExperienceReplay]:
    dataset = config["dataset"]
    count, seed = check_count("dataset.count", dataset["count"]), check_count("dataset.seed", dataset["seed"], least=0)
    env = stack.enter_context(contextlib.closing(scoring.open_env(config["env"])))
    operator = ScriptedOperator(config["env"]["id"], env, noise=dataset["noise"], misjudge=dataset["misjudge"])

    def demonstrate(folder: Path) -> ExperienceReplay:
        with ExperienceReplay(folder, UNLIMITED) as replay:
            record(env, operator, replay, count - replay.num_episodes, seed, StopRequest())
        return _load(folder, config)

    return demonstrate


def _has_begun(folder: Path) -> bool:
    """A run's first checkpoint precedes its first metric and its first collected step."""
    return (folder / "metrics.csv").exists() or any(folder.glob("checkpoints/step_*"))


def _open_replay(folder: Path, capacity: int, resumed: Checkpoint | None) -> ExperienceReplay:
    if resumed and resumed.env_steps and not folder.exists():
        raise StorageError(f"{folder} is missing, so the run cannot resume with what it had collected.")
    return ExperienceReplay(folder, capacity)


def _announce(config: dict[str, Any], schedule: Schedule, prior: ExperienceReplay | None, learner: Learner) -> None:
    parts = [] if prior is None else [f"{len(prior):,} steps in {prior.num_episodes:,} episodes"]
    if schedule.online_steps:
        parts.append(f"{schedule.online_steps:,} online steps, at a replay ratio of {schedule.replay_ratio:g}")
    print(f"Training {config['agent']['name']} on {' and '.join(parts)}.", flush=True)
    if learner.step or learner.env_steps:
        print(f"Resuming after {learner.step:,} updates and {learner.env_steps:,} online steps.", flush=True)
