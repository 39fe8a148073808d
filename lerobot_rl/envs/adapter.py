"""A Gymnasium env as a TorchRL env whose steps are already in the episode layout."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from lerobot_rl.envs.display import Display
from lerobot_rl.envs.info import SUCCESS_NAMES, info_columns, info_fields, succeeded, tells_success, with_plain_keys
from lerobot_rl.envs.operator_reports import REPORT, TELLS_SUCCESS, operator_report
from lerobot_rl.envs.traits import action_as_sent, data_spec_of, is_hardware, layers, step_limit
from lerobot_rl.envs.wrappers.intervention import InterventionWrapper
from lerobot_rl.errors import ConfigError, RenderingError
from lerobot_rl.spec.episode import Columns, Field, Key, Schema
from lerobot_rl.spec.metadata import Task, as_task
from lerobot_rl.spec.observations import observation_name, spell, standard_field, standardise
from lerobot_rl.upstream import to_tensordict

_FLAG = Field((1,), np.dtype(bool))
_NO_BOUND = 1e9  # some envs write the largest float in place of infinity

_Shades = tuple[np.ndarray, np.ndarray]
"""An image's value for black, and the factor that then takes white to 255."""


class GymnasiumEnv(EnvBase):
    """Beside `observation`, steps carry `step_count`, `success` and the numeric entries of `info`.

    TorchRL must know every key in advance, so with `info` the env is reset and given one neutral action here. That is
    never done to an env that `is_hardware`. An env or wrapper can also declare its keys, as an `example_info`.
    What an operator did is always in `operator_report`, since an env may say so only when it happens.
    """

    recipe: dict[str, Any] | None = None
    exceeds_recipe = False  # by a pace or a teleoperator
    """The `id` and options from which `make_env` can make it again."""

    def __init__(self, env: gymnasium.Env, *, info: bool = True, in_worker: bool = False) -> None:
        super().__init__(device="cpu")
        self.gymnasium_env = env
        self.metadata = env.metadata
        self.is_hardware, self.step_limit = is_hardware(env), step_limit(env)
        self.data_spec, self.clips_actions = data_spec_of(env), getattr(env.unwrapped, "clips_actions", False)
        self.reports_sent_action = action_as_sent(env) is not None
        self._display = Display(env)
        self._in_worker = in_worker
        self._from_gym_hil = any(map(_is_gym_hil_input, layers(env)))
        self._next_seed: int | None = None
        self._first_choice = getattr(env.action_space, "start", None)  # ours are numbered from 0
        self._steps = 0
        self.task_description = _task_of(env, {})
        self._observed: dict[str, tuple[Key, spaces.Space, _Shades | None]] = {}
        fields: dict[Key, Field] = {}
        for path, space in _leaves(env.observation_space):
            source = _field_of(space)
            name = observation_name([part for key in path for part in spell(key)], source.shape)
            if name in self._observed:
                raise ConfigError(f"Two of the env's observations would both be called '{name}'. Rename one.")
            field = fields["observation", name] = standard_field(name, source)
            self._observed[name] = path, space, _shades(name, space) if field.is_image else None
        self.action_spec = _action_spec(env.action_space)
        self._no_report = operator_report({}, np.zeros(env.action_space.shape or (), np.float32))
        if self.is_hardware:
            self._no_report[TELLS_SUCCESS] = False
        probed = _probe_info(env) if info and not self.is_hardware else {}
        self._info = _declared_info(env) | probed
        self._report = {(REPORT, name): field for (_, name), field in info_fields(self._no_report).items()}
        self.reports_success = any(("info", name) in self._info for name in SUCCESS_NAMES)
        fields |= self._info | self._report
        fields |= {("step_count",): Field((1,), np.dtype(np.int64)), ("success",): _FLAG}
        self.observation_spec = Composite({key: _spec(field) for key, field in fields.items()})
        self.done_spec = Composite({name: _spec(_FLAG) for name in ("done", "terminated", "truncated")})
        self.reward_spec = Unbounded((1,))

    def render(self) -> np.ndarray | RenderingError:
        """The current uint8 `[H, W, 3]` frame. A worker returns its error, because raising would end the process."""
        try:
            return self._display.render()
        except RenderingError as error:
            if self._in_worker:
                return error
            raise

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._display.close()
        self.is_closed = True

    def _set_seed(self, seed: int | None) -> None:
        self._next_seed = seed

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDict:
        seed, self._next_seed = self._next_seed, None
        self._steps = 0
        self._display.activate()
        observation, info = self.gymnasium_env.reset(seed=seed, **kwargs)
        self.task_description = _task_of(self.gymnasium_env, info)
        return self._pack(observation, with_plain_keys(info), self._no_report, {}, False, False)

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        action = _for_space(tensordict["action"].numpy(force=True), self.gymnasium_env.action_space)
        self._display.activate()
        observation, reward, terminated, truncated, info = self.gymnasium_env.step(action)
        self._steps += 1
        info = with_plain_keys(info)
        report = operator_report(info, action)
        if self._first_choice is not None:
            report["teleop_action"] = report["teleop_action"] - self._first_choice
        if self.reports_sent_action:
            report["teleop_action"] = action_as_sent(self.gymnasium_env)
        report[TELLS_SUCCESS] = tells_success(info)
        self.reports_success |= report[TELLS_SUCCESS]
        if truncated and self._from_gym_hil and not succeeded(info):
            terminated = False  # gym-hil's input wrapper calls a time limit both
        return self._pack(
            observation, info, report, {("reward",): np.array(reward, "f4").reshape(1)}, terminated, truncated
        )

    def _pack(
        self,
        observation: Any,
        info: Mapping[str, Any],
        report: Mapping[str, Any],
        step: Columns,
        terminated: bool,
        truncated: bool,
    ) -> TensorDict:
        for name, (path, space, shades) in self._observed.items():
            value = observation
            for key in path:
                value = value[key]
            value = np.hstack([np.ravel(part) for part in value]) if isinstance(space, spaces.Tuple) else value
            if shades:
                value = np.rint((value - shades[0]) * shades[1]).clip(0, 255).astype(np.uint8)
            # Copied, because some envs reuse their arrays.
            step["observation", name] = np.array(standardise(name, np.asarray(value)[None])[0], order="C")
        step |= info_columns(info, self._info)
        step |= {key: np.array(report[key[1]], field.dtype) for key, field in self._report.items()}
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated or truncated}
        flags["success"] = succeeded(info)
        step |= {(name,): np.array([flag], bool) for name, flag in flags.items()}
        step[("step_count",)] = np.array([self._steps])
        return to_tensordict(step, ())


def _leaves(space: spaces.Space, path: Key = ()) -> Iterator[tuple[Key, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        for name, child in space.items():
            yield from _leaves(child, (*path, name))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Tuple):
        yield path, space
    elif not path:
        raise ConfigError(f"An observation space of {space} is not supported. Wrap the env to give it arrays.")
    else:
        raise ConfigError(
            f"The env's observation '{'.'.join(map(str, path))}' is a {type(space).__name__}, of no fixed shape. "
            "Wrap the env to give it as an array, or leave it out with gymnasium's FilterObservation."
        )


def _field_of(space: spaces.Space) -> Field:
    if isinstance(space, spaces.Tuple):  # its parts are joined into one vector
        if any(part.shape is None for part in space):
            raise ConfigError(f"An observation of {space} is nested. Wrap the env in gymnasium's FlattenObservation.")
        return Field((sum(math.prod(part.shape or ()) for part in space),), np.dtype(np.float32))
    return Field(space.shape or (), np.dtype(space.dtype))


def _shades(name: str, space: spaces.Space) -> _Shades | None:
    """How to bring an image to 0-255 from its bounds, or None to take its values as they are."""
    if not isinstance(space, spaces.Box) or space.dtype == np.uint8:
        return None
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    if max(-low.min(), high.max()) < _NO_BOUND:
        return low, 255 / np.where(high > low, high - low, 1)
    if space.low.dtype.kind != "f":
        return None
    raise ConfigError(
        f"The env's '{name}' is a float image {list(space.shape)} without bounds, so it cannot be scaled to uint8. "
        "Give its Box the values of black and white as low and high, or flatten it if it is not an image."
    )


def _action_spec(space: spaces.Space) -> TensorSpec:
    if isinstance(space, spaces.Box):
        low, high = (torch.tensor(bound, dtype=torch.float32).reshape(-1) for bound in (space.low, space.high))
        return Bounded(low, high) if max(-low.min(), high.max()) < _NO_BOUND else Unbounded(low.shape)
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(space.nvec.tolist())
    if isinstance(space, spaces.MultiBinary):
        return Binary(shape=space.shape)
    raise ConfigError(f"An action space of {space} is not supported. Wrap the env to take one array.")


def _for_space(action: np.ndarray, space: spaces.Space) -> Any:
    """A copy of one of our actions, as the env takes it. Where that is in whole numbers, the nearest allowed ones."""
    action = action.reshape(space.shape or ())
    if np.dtype(space.dtype).kind == "f":
        if isinstance(space, spaces.Box) and not space.is_bounded():  # its spec then lacks even the bounds it has
            action = action.clip(space.low, space.high)
        return action.astype(space.dtype)
    whole = np.rint(action.astype(np.float64)) + getattr(space, "start", 0)
    if isinstance(space, spaces.Discrete):
        return int(whole)
    return np.array(whole.clip(space.low, space.high) if isinstance(space, spaces.Box) else whole, space.dtype)


def _task_of(env: gymnasium.Env, info: Mapping[Any, Any]) -> Task | None:
    """From a reset's `info`, or from the attribute in which LeRobot's envs have it."""
    said = [info.get("task"), *(getattr(layer, "task_description", None) for layer in layers(env))]
    return next((as_task(task) for task in said if isinstance(task, str | np.integer) or type(task) is int), None)


def _is_gym_hil_input(layer: gymnasium.Env) -> bool:
    return type(layer).__name__ == "InputsControlWrapper"


def _declared_info(env: gymnasium.Env) -> Schema:
    fields: Schema = {}
    for layer in layers(env):
        fields |= info_fields(vars(layer).get("example_info", {}))
    return fields


def _probe_info(env: gymnasium.Env) -> Schema:
    env = env.env if isinstance(env, InterventionWrapper) else env  # the operator is not there yet
    space = env.action_space
    neutral = np.zeros(space.shape or ())
    neutral = np.asarray(neutral.clip(space.low, space.high)) if isinstance(space, spaces.Box) else neutral
    return info_fields(with_plain_keys(env.reset()[1]), with_plain_keys(env.step(_for_space(neutral, space))[4]))


def _spec(field: Field) -> TensorSpec:
    dtype = torch.from_numpy(np.zeros(0, field.dtype)).dtype
    return Categorical(2, field.shape, dtype=dtype) if dtype == torch.bool else Unbounded(field.shape, dtype=dtype)
