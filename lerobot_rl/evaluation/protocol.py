"""The choices on which papers' scores differ: when success is judged, whether actions are sampled, and the scale."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from lerobot_rl.errors import ConfigError, check_flag, check_known, check_number
from lerobot_rl.spec.data_spec import DataSpec

ANY, LAST = "any", "last"


@dataclasses.dataclass(frozen=True)
class EvalProtocol:
    """Its fields are keywords of `eval_policy`, options under `eval`, and keys of the scores."""

    success_at: str = ANY
    stochastic: bool = False
    reference_returns: Sequence[float] | None = None

    def __post_init__(self) -> None:
        check_known([str(self.success_at)], (ANY, LAST), "success_at cannot be")
        check_flag("stochastic", self.stochastic)
        object.__setattr__(self, "reference_returns", checked_references(self.reference_returns))

    def or_references_of(self, data_spec: DataSpec | None, env_id: object, max_steps: int | None) -> Self:
        """Unless it has its own, with those of a policy's dataset. They hold only for whole episodes of its env."""
        if self.reference_returns or data_spec is None:
            return self
        is_its_env = data_spec.env.get("id") == str(env_id).rpartition(":")[2]
        is_cut_short = max_steps is not None and max_steps < data_spec.env.get("max_steps", 0)
        if not is_its_env or is_cut_short:
            return self
        return dataclasses.replace(self, reference_returns=data_spec.reference_returns)

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def departures(self) -> dict[str, Any]:
        """What changes the episodes or their outcomes, and is not the default."""
        return {name: vars(self)[name] for name in ("success_at", "stochastic") if vars(self)[name] != _DEFAULTS[name]}


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(EvalProtocol)}


def checked_references(given: Any) -> list[float] | None:
    if given is None:
        return None
    pair = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ConfigError(
            f"reference_returns is a random policy's return and an expert's, as in [-1200,-150]; not {given!r:.200}."
        )
    random, expert = (check_number("Each of reference_returns", value) for value in pair)
    if random >= expert:
        raise ConfigError(f"reference_returns has the random policy's return first, which is the lower; not {pair}.")
    return [random, expert]


def normalized_score(mean_return: float, reference_returns: Sequence[float]) -> float:
    """D4RL's scale (Fu et al. 2020): 0 at a random policy's return, and 100 at an expert's."""
    random, expert = reference_returns
    return 100 * (mean_return - random) / (expert - random)
