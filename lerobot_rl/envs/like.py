"""The options that run a robot as some data was made, or as an agent was trained."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from lerobot_rl.errors import ConfigError, spelled
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import as_demonstrated, recorded_data_spec
from lerobot_rl.robots.data_spec import arm_of, is_of_pair
from lerobot_rl.robots.from_lerobot import camera_sources, nested
from lerobot_rl.robots.limits import is_velocity
from lerobot_rl.robots.make import NAMING, is_driver, is_pair
from lerobot_rl.robots.serial_arm import LEADER_SPEED, POLICY_SPEED
from lerobot_rl.robots.setups import without_cameras
from lerobot_rl.spec.data_spec import DEGREES, DEGREES_OR_PERCENT, OF_RANGE, PERCENT, DataSpec
from lerobot_rl.spec.episode import ACTION, Schema

_TOOL_ACTION = (4,)
_CAPTURED_SIDE = 360  # whole frames with a shorter side have usually been resized since a camera took them
_BY_ACTION = ("limits", "policy_speed", "home")  # what a driver takes from the data's entry "driver"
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
        used = {key[-1] for key, field in self.schema.items() if field.is_image}
        if self.schema:
            given = without_cameras(given, set(spare_cameras) - used)
        if not isinstance(given.get("cameras") or {}, Mapping):  # which the env refuses
            return dict(given)
        by_driver = self._is_for_driver(given)
        options = self._for_driver(given) if by_driver else self._for_arms(given)
        if self.data_spec.fps:
            options["fps"] = self.data_spec.fps
        options |= self._cameras(given.get("cameras") or {}, has_own=by_driver)
        if self.schema and (unused := _own_cameras(given) - used):
            options["cameras"] = dict.fromkeys(unused)
        by_name = [
            name for name in ("cameras", "crop", "capture", *_BY_ACTION) if isinstance(options.get(name), Mapping)
        ]
        merged = {name: options[name] | dict(given[name]) for name in by_name if isinstance(given.get(name), Mapping)}
        return options | dict(given) | merged

    def _is_for_driver(self, given: Mapping[str, Any]) -> bool:
        """A learner names no robot, and goes by the data."""
        if any(given.get(name) for name in (*NAMING, "units")) or is_driver(given):
            return is_driver(given)
        return "driver" in self.data_spec.env and not arm_of(self.data_spec)

    def _for_driver(self, given: Mapping[str, Any]) -> dict[str, Any]:
        env = self.data_spec.env
        if OF_RANGE in self.data_spec.units.get("action", ()):
            raise ConfigError(
                f"The actions of {self.name} are ±1, which only our own arms take. Load a recording by joints with "
                "units=degrees or units=percent, as the driver counts."
            )
        said = env["driver"] if isinstance(env.get("driver"), Mapping) else {}
        options = {name: said[name] for name in _BY_ACTION if isinstance(said.get(name), Mapping) and said[name]}
        options = {option: {spelled(name): value for name, value in each.items()} for option, each in options.items()}
        if isinstance(said.get("velocities"), list):
            options["velocities"] = said["velocities"]
        listed = given.get("velocities") or options.get("velocities") or []
        moving = [*map(spelled, map(str, listed)), *filter(is_velocity, options.get("limits", ()))]
        for name in moving:  # which start at zero, and whose range is their speed
            for option in options.keys() & {"home", "policy_speed"}:
                options[option].pop(name, None)
            if name in options.get("limits", ()):
                low, high = options["limits"][name]
                options["limits"][name] = [min(low, 0), max(high, 0)]
        return options | ({"max_steps": env["max_steps"]} if "max_steps" in env else {})

    def _for_arms(self, given: Mapping[str, Any]) -> dict[str, Any]:
        data_spec = self.data_spec
        options = {name: data_spec.env[name] for name in _TAKEN_OVER if name in data_spec.env}
        if isinstance(options.get("workspace"), str):
            del options["workspace"]
        if arm := arm_of(data_spec):
            options.setdefault("arm", arm)
            if (given.get("port") and is_of_pair(data_spec)) or (is_pair(given) and not is_of_pair(data_spec)):
                counts = ("two arms", "one") if is_of_pair(data_spec) else ("one arm", "two")
                raise ConfigError(f"{self.name.capitalize()} is of {counts[0]}, but this robot has {counts[1]}.")
        if ACTION in self.schema and self.schema[ACTION].shape != _TOOL_ACTION:
            options.setdefault("control", "joints")
        options |= self._units(given.get("units"))
        if data_spec.env.get("leader"):  # whose limit says nothing of what a policy needs
            options.setdefault("policy_speed", POLICY_SPEED)
        for name in ("max_speed", "policy_speed"):
            if isinstance(options.get(name), int | float):
                options[name] = min(options[name], LEADER_SPEED)  # only the user can allow more
        return options

    def _units(self, given: str | None) -> dict[str, Any]:
        units = self.data_spec.units.get("action", [])
        if DEGREES_OR_PERCENT in units and not given:
            raise ConfigError(
                f"The joints of {self.name} are in one of LeRobot's units, and their values do not show which. Say "
                "units=degrees or units=percent (-100 to 100); on the command line, env.units= or dataset.units=."
            )
        known = given or next((unit for unit in (DEGREES, PERCENT) if unit in units), None)
        return {"units": known} if known else {}

    def _cameras(self, sources: Mapping[str, Any], *, has_own: bool) -> dict[str, Any]:
        """With `has_own`, a camera that is not among the sources is taken to be part of the robot."""
        sources = camera_sources(sources)
        sizes = {key[-1]: field.shape[1:] for key, field in self.schema.items() if field.is_image}
        used = [name for name in sizes if sources.get(name) is not None or (has_own and name not in sources)]
        if not used:
            return {}
        distinct = {sizes[name] for name in used}
        known = {name: self.data_spec.cameras[name] for name in used if name in self.data_spec.cameras}
        crops = {name: camera["crop"] for name, camera in known.items() if camera.get("crop")}
        capture = {
            name: {"size": camera["captured"]}
            for name, camera in known.items()
            if name in sources and (name in crops or min(camera["captured"]) >= _CAPTURED_SIDE)
        }
        size = list(distinct.pop()) if len(distinct) == 1 and (0, 0) not in distinct else None
        return {"image_size": size, "crop": crops or None, "capture": capture or None}


def _own_cameras(given: Mapping[str, Any]) -> set[str]:
    """Those that a driver is known to have before it is made."""
    if given.get("lerobot"):
        return set(nested(given["lerobot"], "lerobot").get("cameras", ()))
    features = getattr(given.get("driver"), "observation_features", {})
    return {name for name, kind in features.items() if isinstance(kind, tuple | list) and tuple(kind[2:]) == (3,)}
