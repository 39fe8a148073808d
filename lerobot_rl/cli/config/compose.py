"""A command's typed options. Hydra composes the groups and the experiment, and structured configs check the rest."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import hydra
from hydra.errors import HydraException
from omegaconf import BooleanNode, DictConfig, FloatNode, IntegerNode, ListConfig, OmegaConf, StringNode
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException, ValidationError

from lerobot_rl.cli.config import experiments, schema
from lerobot_rl.cli.config.arguments import Argument, last_of, literal, split_paths
from lerobot_rl.cli.config.robots import NamedRobot
from lerobot_rl.errors import ConfigError, spelled, suggestion
from lerobot_rl.runs.choices import OBJECT, Choice
from lerobot_rl.runs.folder import check_imports_nothing, defaults_for_resuming, leaves
from lerobot_rl.runs.named_robot import of_setup
from lerobot_rl.runs.options import Options, choices_in, from_dict, groups_of

_ELSEWHERE = {"learning_rate": "lr", "gamma": "discount", "utd_ratio": "replay_ratio"}  # other tools' names for ours
_KINDS: dict[type, str] = {BooleanNode: "true or false", IntegerNode: "a whole number", FloatNode: "a number"}
_ADVICE = {
    "agent": " For your own, write agent=package:Class.",
    "dataset": " For a file, write dataset.path={}.",
    "env": " For a Gymnasium id, write env=gym env.id={}.",
}


def compose(kind: type[Options], typed: Sequence[str], *, may_resume: bool = True) -> Options:
    """Later wins: defaults, our experiment, a resumed run or checkpoint, the user's files, a robot, the arguments."""
    arguments = read(kind, typed)
    if robot := NamedRobot.among(arguments, kind):
        arguments = robot.arguments(arguments)
    saved = _saved(kind, arguments, may_resume)
    config = composed(kind, arguments, robot.defaults(arguments, saved) if robot else saved)
    with _naming(""):
        options: Any = from_dict(kind, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))  # type: ignore[arg-type]
    if "env" not in groups_of(kind):
        return options
    named = _keys_of_env(each.name for each in arguments if not each.origin)
    given = _keys_of_env(each.key for each in arguments) | ({"id"} if last_of(arguments, "env") else set())
    env = dataclasses.replace(options.env, named=named, given=given)
    return dataclasses.replace(options, env=of_setup(env, robot.setup, in_person=robot.in_person) if robot else env)


def _keys_of_env(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name.removeprefix("env.") for name in names if name.startswith("env."))


def read(kind: type, typed: Sequence[str]) -> list[Argument]:
    stray, typed = split_paths(typed)
    if stray:
        raise ConfigError(f"'{stray[0]}' is not an option. Options are written as name=value.")
    arguments = list(map(Argument.typed, typed))
    return experiments.expand(arguments) if hasattr(kind, "experiment") else arguments


def composed(kind: type, arguments: Sequence[Argument], saved: Mapping[str, Any]) -> DictConfig:
    groups = groups_of(kind)
    experiment = last_of(arguments, "experiment") if hasattr(kind, "experiment") else None
    chosen = choices_in(kind, saved) | _choices(kind, arguments)
    own_agent = chosen["agent"] if ":" in chosen.get("agent", "") else None
    overrides = [f"{group}={'own' if name == own_agent else name}" for group, name in chosen.items()]
    if experiment and "experiment" not in saved:  # a resumed run has saved all that its experiment set
        overrides.append(f"experiment={experiment.text}")
    name = schema.register(kind, own_agent)
    with _naming(""), hydra.initialize_config_dir(str(experiments.CONFIGS), version_base=None):
        config = hydra.compose(name, overrides)
        for group in groups:
            schema.drop_unused(config[group])
        for group in saved.keys() & groups:
            OmegaConf.set_struct(config[group], False)  # an env or an agent may have been given more with a `+`
        config.merge_with(literal(dict(saved)))
    settings = [argument for argument in arguments if argument.name not in groups]
    assigned = {_assign(config, argument): argument for argument in settings}
    for key, argument in assigned.items():  # only now do interpolations have their values
        with _naming(argument.origin):
            OmegaConf.select(config, key)
    return config


def _saved(kind: type, arguments: Sequence[Argument], may_resume: bool) -> dict[str, Any]:
    """The options of the run that is resumed, those that `init_from` supplies, or the env of the checkpoint."""
    if may_resume and hasattr(kind, "resume") and (resume := last_of(arguments, "resume")):
        folder = last_of(arguments, "output_dir")
        interpolated = folder and folder.origin and "${" in folder.text
        where = composed(kind, arguments if interpolated else [resume, *filter(None, [folder])], {})
        if not where.resume:
            return {}
        names_robot = bool(last_of(arguments, "robot"))
        saved = defaults_for_resuming(where.output_dir, _choices(kind, arguments), names_robot=names_robot)
        _check_trusted(saved.get("env", {}), arguments)
        if OBJECT in dict(leaves(saved)).values():
            raise ConfigError("This run was given Python objects. Resume it with lerobot_rl.train, and those objects.")
        return saved
    if hasattr(kind, "init_from"):
        return _inherited(kind, arguments)
    checkpoint = last_of(arguments, "checkpoint") if hasattr(kind, "checkpoint") else None
    if checkpoint is None or checkpoint.text == "null" or last_of(arguments, "env"):
        return {}

    from lerobot_rl.training.checkpoints import Checkpoint

    found = Checkpoint.load(checkpoint.word, weights=False)
    recipe = found.env or {"id": "robot" if found.spaces.data_spec.env.get("id") == "robot" else None}
    _check_trusted(recipe, arguments)
    return {"env": recipe}


def _inherited(kind: type, arguments: Sequence[Argument]) -> dict[str, Any]:
    """What the run in `init_from` supplies, where neither the arguments nor an experiment choose."""
    start = last_of(arguments, "init_from")
    if start is None or start.text == "null":
        return {}

    from lerobot_rl.runs.init_from import inherited

    agent = _choices(kind, arguments).get("agent")
    chosen = {each.name for each in arguments if each.name in ("env", "dataset")}
    chosen |= {"dataset" for each in arguments if each.name == "dataset.path"}
    if experiment := last_of(arguments, "experiment"):
        chosen |= {"agent", *experiments.subjects_of(experiment.text)}
    groups = inherited(start.word, chosen, agent)
    _check_trusted(groups.get("env", {}), arguments)
    return groups


def _check_trusted(env: Mapping[str, Any], arguments: Sequence[Argument]) -> None:
    if not last_of(arguments, "env.id"):
        check_imports_nothing(env)


def _choices(kind: type, arguments: Sequence[Argument]) -> dict[str, str]:
    groups = groups_of(kind)
    return {each.name: _chosen(groups[each.name], each) for each in arguments if each.name in groups}


def _chosen(group: Choice, argument: Argument) -> str:
    word = "none" if argument.text == "null" else argument.word
    if word in group.names() or (argument.name == "agent" and ":" in word):
        return word
    if spelled(word) not in group.names():
        hint = suggestion(spelled(word), group.names()) + _ADVICE.get(argument.name, "").format(word)
        raise ConfigError(f"{argument.origin}There is no {argument.name} '{word}'. {hint}")
    return spelled(word)


def _assign(config: DictConfig, argument: Argument) -> str:
    """Returns the key, as we spell it."""
    known = dict(nodes(config))
    key = argument.name if argument.name in known else argument.key
    # Below an option that takes a mapping, such as `keys`, the names are the user's, and may hold dots.
    outer = next((name for name in known if key.startswith(f"{name}.") and _takes_a_mapping(known[name])), None)
    node = known.get(key)
    with _naming(argument.origin):
        if key not in known and not outer and not (argument.adds and key.startswith(("env.", "agent."))):
            extra = f" To pass it to the env anyway, write +{key}=..." if key.startswith("env.") else ""
            raise ConfigError(f"There is no option '{key}'. {_hint(key, list(known))}{extra}")
        if argument.text == "None" and key in known:
            raise ConfigError(f"For no value, write {key}=null, not None.")
        if isinstance(node, StringNode) and argument.nested:
            raise ConfigError(f"{key} must be text. Put it in quotes.")
        value = argument.as_text() if isinstance(node, StringNode) else argument.as_yaml()
        if key not in known and argument.quoted:  # nothing says what type it should have, so its quotes do
            value = argument.text
        if isinstance(node, IntegerNode) and isinstance(value, float) and value.is_integer():
            if re.fullmatch(r"[1-9]\d{0,2}\.000", text := argument.text):
                raise ConfigError(f"{key}={text} could mean {text[:-4]} or {text[:-4]}000. Write it without the point.")
            value = int(value)
        if outer:
            key, value = outer, dict(OmegaConf.select(config, outer) or {}) | {key.removeprefix(f"{outer}."): value}
        try:
            OmegaConf.update(config, key, value, merge=False, force_add=True)
        except ValidationError as error:
            wanted = "a list, as in [1, 2]" if isinstance(node, ListConfig) else _KINDS.get(type(node), "text")
            raise ConfigError(f"{key} must be {wanted}, not '{argument.text:.200}'.") from error
    return key


def nodes(config: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each option's dotted key, and the node that knows its type."""
    for name in config:
        node = config._get_node(name)
        if isinstance(node, DictConfig) and dataclasses.is_dataclass(OmegaConf.get_type(node)):
            yield from nodes(node, f"{prefix}{name!s}.")
        else:
            yield f"{prefix}{name!s}", node


def _takes_a_mapping(node: Any) -> bool:
    return not isinstance(node, (StringNode, ListConfig, *_KINDS))


def _hint(key: str, known: list[str]) -> str:
    meant = "output_dir" if key.startswith("hydra.") else _ELSEWHERE.get(key.rpartition(".")[2], key)
    near = sorted((name for name in known if name.endswith(f".{meant}") or name.startswith(f"{meant}.")), key=len)
    hint = suggestion(near[0] if near and meant not in known else meant, known)
    return hint if len(hint) < 200 else "--help lists them."


@contextlib.contextmanager
def _naming(origin: str) -> Iterator[None]:
    """Errors in one line, which starts with the file and line that caused them."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key}= is required.") from error
    except (ConfigError, HydraException, OmegaConfBaseException) as error:
        raise ConfigError(origin + " ".join(str(error).partition("\n    full_key")[0].split())) from error
