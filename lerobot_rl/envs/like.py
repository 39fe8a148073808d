"""The options that run an arm as some data was made, or as an agent was trained."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from lerobot_rl.envs.real.env import LEADER_SPEED, POLICY_SPEED
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import as_demonstrated, recorded_data_spec
from lerobot_rl.robots.data_spec import arm_of
from lerobot_rl.robots.setups import without_cameras
from lerobot_rl.spec.data_spec import DEGREES, DEGREES_OR_PERCENT, PERCENT, DataSpec
from lerobot_rl.spec.episode import ACTION, Schema

_TOOL_ACTION = (4,)
_CAPTURED_SIDE = 360  # whole frames with a shorter side have usually been resized since a camera took them
_TAKEN_OVER = ("arm", "control", "units", "workspace", "home", "max_steps", "max_speed", "policy_speed")
"""No other option is ever read from data, which therefore cannot name a device or a file."""


class Like(NamedTuple):
    name: str  # for messages
    data_spec: DataSpec
    schema: Schema  # with frames as the env gives them

    @classmethod
    def of(cls, source: Any, episode: int | None = None) -> Self:
        """From a buffer or one `episode` of it, or from anything with `spaces`, such as an agent."""
        if isinstance(source, cls):
            return source
        if isinstance(source, ExperienceReplay):
            return cls(
                "the dataset",
                as_demonstrated(recorded_data_spec(source), source, episode),
                source.store.schema,
            )
        if not isinstance(getattr(spaces := getattr(source, "spaces", None), "data_spec", None), DataSpec):
            raise ConfigError(f"like= takes a dataset from load_dataset, or an agent; not {source!r:.200}.")
        return cls("the policy", spaces.data_spec, spaces.unframed.schema)  # type: ignore[union-attr]

    def check(self, env: DataSpec) -> None:
        self.data_spec.check_fits(env, (self.name, "the env"), "Leave that option of the env out.")

    def robot_options(self, given: Mapping[str, Any], spare_cameras: Collection[str] = ()) -> dict[str, Any]:
        """`given`, and what the source says of each option that it leaves out. Spare cameras that it lacks go."""
        data_spec, used = self.data_spec, {key[-1] for key, field in self.schema.items() if field.is_image}
        if self.schema:
            given = without_cameras(given, set(spare_cameras) - used)
        options = {name: data_spec.env[name] for name in _TAKEN_OVER if name in data_spec.env}
        if isinstance(options.get("workspace"), str):
            del options["workspace"]
        if data_spec.fps:
            options["fps"] = data_spec.fps
        if arm := arm_of(data_spec):
            options.setdefault("arm", arm)
        if ACTION in self.schema and self.schema[ACTION].shape != _TOOL_ACTION:
            options.setdefault("control", "joints")
        options |= self._units(given.get("units"))
        if data_spec.env.get("leader"):  # whose limit says nothing of what a policy needs
            options.setdefault("policy_speed", POLICY_SPEED)
        for name in ("max_speed", "policy_speed"):
            if isinstance(options.get(name), int | float):
                options[name] = min(options[name], LEADER_SPEED)  # only the user can allow more
        options |= self._cameras(given.get("cameras") or {})
        by_camera = [name for name in ("crop", "capture") if options.get(name) and isinstance(given.get(name), Mapping)]
        return options | dict(given) | {name: options[name] | dict(given[name]) for name in by_camera}

    def _units(self, given: str | None) -> dict[str, Any]:
        units = self.data_spec.units.get("action", [])
        if DEGREES_OR_PERCENT in units and not given:
            raise ConfigError(
                f"The joints of {self.name} are in one of LeRobot's units, and their values do not show which. Say "
                "units=degrees or units=percent (-100 to 100); on the command line, env.units= or dataset.units=."
            )
        known = given or next((unit for unit in (DEGREES, PERCENT) if unit in units), None)
        return {"units": known} if known else {}

    def _cameras(self, sources: Any) -> dict[str, Any]:
        if not isinstance(sources, Mapping):  # which the env refuses
            return {}
        sizes = {key[-1]: field.shape[1:] for key, field in self.schema.items() if field.is_image}
        used = [name for name in sizes if sources.get(name) is not None]
        if not used:
            return {}
        distinct = {sizes[name] for name in used}
        known = {name: self.data_spec.cameras[name] for name in used if name in self.data_spec.cameras}
        crops = {name: camera["crop"] for name, camera in known.items() if camera.get("crop")}
        capture = {
            name: {"size": camera["captured"]}
            for name, camera in known.items()
            if name in crops or min(camera["captured"]) >= _CAPTURED_SIDE
        }
        size = list(distinct.pop()) if len(distinct) == 1 else None
        return {"image_size": size, "crop": crops or None, "capture": capture or None}
