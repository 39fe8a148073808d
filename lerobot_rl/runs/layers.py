"""What lies under the options that a user gives: an earlier run, and an arm's set-up.

The command line and `lr.train` both call `resolve_run`, so they cannot differ. It imports torch only to read a
checkpoint or to ask an agent.
"""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lerobot_rl.agents.registry import BASE, agent_names, builder_of, is_at_hand
from lerobot_rl.config.options import OBJECT, Origin, as_dict, groups_of, leaves
from lerobot_rl.config.resolve import Options, Setting, chosen, last_of, resolve, settings_in, value_of
from lerobot_rl.envs.registry import GYMNASIUM_EXTRAS, is_arm
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.setups import SETUP_OPTIONS, Setup
from lerobot_rl.runs.choices import DatasetChoice, EnvChoice
from lerobot_rl.runs.folder import CONFIG, DEMONSTRATIONS, SETUP, read_options
from lerobot_rl.runs.options import EvalOptions, TrainOptions
from lerobot_rl.runs.setup_layer import with_setup, without_absent_cameras, without_setup

# What a resumed run may change: its length, how it is watched, and where it runs.
_CHANGEABLE = {
    *("offline_steps", "online_steps", "log_every", "checkpoint_every", "eval", "reward", "task"),
    *("logger", "console", "console_host", "console_port", "countdown", "insecure"),
    *("device", "compile", "source", "link", "teleop", "fps", "frames", "robot", "classifier", "random_warmup"),
    "scene",
    *("resume", "output_dir", "config_dir", "dataset.path", "dataset.root", "env.port"),
    *("unfinished", "env.num_envs", "env.parallel"),
    "init_from",  # since its weights come from its own checkpoint
}
_CHANGEABLE_ON_AN_ARM = {f"env.{name}" for name in (*SETUP_OPTIONS, "policy_speed", "any_calibration")}


def resolve_run(
    kind: type[Options], given: Sequence[Setting], *, may_resume: bool = True, start: Mapping[str, Any] | None = None
) -> Options:
    """A command's typed options. `start` is the name and settings of an agent that was given as `init_from`."""
    is_resumed = may_resume and bool(value_of(kind, given, "resume"))
    if is_resumed and kind is EvalOptions:
        given = [*settings_in(kind, _resumed_trial(given), Origin.EARLIER_RUN), *given]
        is_resumed = False
    if not is_resumed:
        return _resolve_checked(kind, with_layers(kind, given, start))

    saved = _resumed_run(given)
    _check_objects_are_given(saved, given)
    given = [each for each in given if each.origin is not Origin.EXPERIMENT]  # the run has saved all of those
    settings = [*settings_in(kind, saved, Origin.EARLIER_RUN), *given]
    options: Any = _resolve_checked(kind, with_setup(kind, settings, resumed_env=saved["env"]))
    _check_agrees(options, saved)
    return options


def with_layers(kind: type, given: Sequence[Setting], start: Mapping[str, Any] | None = None) -> list[Setting]:
    """A new run's settings: what it inherits, its arm's, and those that were given."""
    init_from = value_of(kind, given, "init_from")
    checkpoint = value_of(kind, given, "checkpoint")
    earlier = {}
    if start is not None:
        earlier = _inherited_agent(start, start["name"], given)
    elif init_from not in (None, OBJECT):
        earlier = _inherited_run(init_from, given)
    elif checkpoint and "env" in groups_of(kind) and not (last_of(given, "env") or value_of(kind, given, "robot")):
        earlier = _checkpoints_env(EvalOptions.paths_in(checkpoint)[0])
    return with_setup(kind, [*settings_in(kind, earlier, Origin.EARLIER_RUN), *given])


def _resolve_checked(kind: type[Options], settings: Sequence[Setting]) -> Options:
    options: Any = resolve(kind, settings)
    if "env" not in groups_of(kind):
        return options
    _check_imports_nothing(options.env)
    if options.robot:
        return dataclasses.replace(options, env=without_absent_cameras(options.env, Setup.load(options.robot)))
    return options


def _resumed_run(given: Sequence[Setting]) -> dict[str, Any]:
    """The run's saved options, less those that came from its arm's set-up, which is read afresh."""
    output_dir = value_of(TrainOptions, given, "output_dir")
    if not output_dir:
        raise ConfigError("resume=true needs the run's folder, as output_dir=DIR.")
    folder = Path(output_dir).expanduser()
    if not (folder / CONFIG).is_file():
        raise ConfigError(f"There is no run to resume in {folder}: it has no {CONFIG}.")
    saved = read_options(folder, filled_in=False)
    saved.pop("scene", None)  # which may lift a guard, and so is said anew at each start
    name = str(saved["agent"].get("name"))
    if name not in (_named_agent(given), OBJECT) and not is_at_hand(name):
        advice = f"If you trust it, pass agent={name}." if ":" in name else "Register it, and resume from Python."
        raise ConfigError(f"This run has the agent '{name}', and a run's folder never imports one by itself. {advice}")
    if saved.get("robot") and (folder / SETUP).is_file():
        saved["env"] = without_setup(saved["env"], Setup.load(folder / SETUP))
    return saved


def _resumed_trial(given: Sequence[Setting]) -> dict[str, Any]:
    from lerobot_rl.evaluation.ledger import Ledger

    output_dir = value_of(EvalOptions, given, "output_dir")
    if not output_dir:
        raise ConfigError("resume=true needs the trial's folder, as output_dir=DIR.")
    saved = Ledger.open(Path(output_dir).expanduser()).options
    if not saved:
        raise ConfigError(f"The trial in {output_dir} was begun by eval_policies. Resume it with that.")
    return {name: value for name, value in saved.items() if name in EvalOptions.TAKEN_OVER}


def _inherited_run(path: str, given: Sequence[Setting]) -> dict[str, Any]:
    """The agent, the env and the dataset of the run in `init_from`, where nothing else is chosen. Never an arm."""
    from lerobot_rl.training.checkpoints import Checkpoint

    checkpoint = Checkpoint.load(path, weights=False)
    experiment = {each.name.partition(".")[0] for each in given if each.origin is Origin.EXPERIMENT}
    groups: dict[str, Any] = {}
    if not experiment:
        if _named_agent(given) is None and checkpoint.agent["name"] not in agent_names():
            raise ConfigError(
                f"{checkpoint.path} holds a '{checkpoint.agent['name']}' agent. To improve it, pass agent=residual; "
                "to train an agent of your own further, name it with agent=package:Class."
            )
        groups |= _inherited_agent(checkpoint.agent, checkpoint.builder, given)
    if "env" not in experiment and not last_of(given, "env"):
        is_simulated = checkpoint.env and not is_arm(checkpoint.env.get("id"))
        groups["env"] = checkpoint.env if is_simulated else {"id": None}

    run = checkpoint.path.parent.parent
    has_options = checkpoint.path.parent.name == "checkpoints" and (run / CONFIG).is_file()
    has_own_data = "dataset" in experiment or last_of(given, "dataset") or last_of(given, "dataset.path")
    if has_options and not has_own_data:
        dataset = read_options(run)["dataset"]
        if (run / DEMONSTRATIONS).is_dir():
            dataset["path"] = str(run / DEMONSTRATIONS)
        if dataset.get("name") in DatasetChoice.names():
            groups["dataset"] = dataset
    return groups


def _inherited_agent(agent: Mapping[str, Any], builder: str | None, given: Sequence[Setting]) -> dict[str, Any]:
    """Its settings, if the new run's agent is the same one, under either of its names."""
    named = _named_agent(given)
    if named not in (None, agent["name"], builder):
        return {}
    return {"agent": {**agent, "name": named or agent["name"]}}


def _checkpoints_env(path: str) -> dict[str, Any]:
    """The env that a policy was trained in."""
    from lerobot_rl.training.checkpoints import Checkpoint

    checkpoint = Checkpoint.load(path, weights=False)
    recorded_on = checkpoint.spaces.data_spec.env.get("id")
    return {"env": checkpoint.env or {"id": recorded_on if is_arm(recorded_on) else None}}


def _named_agent(given: Sequence[Setting]) -> str | None:
    choice = chosen(TrainOptions, "agent", given)
    return choice.value if choice.origin >= Origin.FILE else None


def _check_imports_nothing(env: EnvChoice) -> None:
    """Gymnasium imports the module in an id such as "package:Task-v0", and a run's files may not ask for that."""
    module = str(env.name or "").rpartition(":")[0]
    if module and env.origin_of("id") is Origin.EARLIER_RUN and module not in (*sys.modules, *GYMNASIUM_EXTRAS):
        raise ConfigError(
            f"Making the saved env would import a module, which no file can ask for. If you trust it, pass "
            f"env.id={env.name}; in Python, give that as the env."
        )


def _check_objects_are_given(saved: Mapping[str, Any], given: Sequence[Setting]) -> None:
    given_again = {each.name for each in given}
    for key, value in leaves(saved):
        name = key.removesuffix(".name").removesuffix(".id")
        if name == f"agent.{BASE}":
            name = "init_from"
        elif name == "init_from":  # the run's own checkpoint has those weights
            continue
        if value == OBJECT and not any(name == each or name.startswith(f"{each}.") for each in given_again):
            raise ConfigError(
                f"This run's {name} is a Python object. To resume it, give that to lerobot_rl.train again."
            )


def _check_agrees(options: TrainOptions, saved: Mapping[str, Any]) -> None:
    """A resumed run may not contradict its saved options."""
    saved_options = resolve(TrainOptions, settings_in(TrainOptions, saved, Origin.EARLIER_RUN))
    before = dict(leaves(as_dict(saved_options)))
    asked = dict(leaves(as_dict(options)))
    changeable = _CHANGEABLE | (_CHANGEABLE_ON_AN_ARM if options.env.is_arm else set())
    if options.agent.name != OBJECT:
        builder = builder_of(str(options.agent.name))
        changeable |= {f"agent.{name}" for name in getattr(builder, "follows_schedule", ())}
    for key in ["experiment", "agent.name", *asked, *before]:
        parts = key.split(".")
        if before.get(key) != asked.get(key) and not changeable & {parts[0], ".".join(parts[:2])}:
            raise ConfigError(f"This run has {key}={before.get(key)}, and cannot resume with {key}={asked.get(key)}.")
