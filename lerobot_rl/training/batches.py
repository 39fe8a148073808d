"""What the learner samples from."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.values import DEMONSTRATION, PRIORITY_WEIGHT
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset, Mix, for_each_member, members_of, shares_of
from lerobot_rl.replay.sampling.batch_reader import GatherOptions
from lerobot_rl.replay.sampling.hindsight import Hindsight
from lerobot_rl.replay.sampling.options import SampleOptions, to_device
from lerobot_rl.replay.sampling.prioritized import takes_priorities
from lerobot_rl.replay.sampling.samplers import StepSampler
from lerobot_rl.training.interventions import weighted_up
from lerobot_rl.upstream import unused_copy

_SHAPING = ("sampler", *GatherOptions.__annotations__)


def shaping_options(view: ExperienceReplay) -> SampleOptions:
    """Those of a view that say which steps a batch has, and what is read around them."""
    given: Any = {name: value for name, value in view.sampling.items() if name in _SHAPING and value is not None}
    if not isinstance(given.get("sampler"), StepSampler | None):
        given["sampler"] = unused_copy(given["sampler"])
    return given


def check_honoured(agent: Agent, prior: ExperienceReplay) -> None:
    """Refuse a view that asks for other batches than the agent does."""
    if prior.sampling.get("flat") and not agent.sampling.get("flat"):
        raise ConfigError(
            "The dataset is a view with flat=True, but the agent's policy would be given nested observations. "
            "Give flat=True to LossAgent, or leave it out of the view."
        )
    ours, theirs = agent.sampling, shaping_options(prior)
    for name in sorted(ours.keys() & theirs.keys()):
        mine, asked = ours.get(name), theirs.get(name)
        if name == "sampler" or mine != asked:
            said = [type(each).__name__ if name == "sampler" else each for each in (asked, mine)]
            raise ConfigError(
                f"The dataset is a view with {name}={said[0]}, but the agent samples with {name}={said[1]}. "
                "Leave it out of the view, or give the agent the same setting; its gamma is called discount."
            )


def _in_words(shares: list[float]) -> str:
    return f"a Mix with the shares {[round(share, 6) for share in shares]}" if len(shares) > 1 else "one buffer"


class _Drawn(NamedTuple):
    batch: TensorDictBase  # on the CPU, where its indices are needed again
    source: ExperienceReplay | Mix


class TrainingBatches:
    """Online, `prior_share` of a batch is demonstrations: prior data and interventions, each step equally likely.

    The interventions are a view of `replay`, so their frames are stored once. For an agent off the CPU, a thread
    draws the next batch into pinned memory during each update, and a batch crosses to the device once, as a whole.
    """

    def __init__(
        self,
        agent: Agent,
        prior: Dataset | None,
        replay: ExperienceReplay | None,
        batch_size: int,
        prior_share: float,
        hindsight: Hindsight | None = None,
        takeover_share: float = 0.0,
    ) -> None:
        buffers = {}
        if replay is not None and prior is not None and (shared := shaping_options(members_of(prior)[0])):
            replay = replay.view(**shared)  # so that the two can be mixed
        if replay is not None:
            buffers = {"takeovers": replay.view("intervention"), "replay": replay}
        options = SampleOptions(batch_size=batch_size)
        if hindsight:
            options["hindsight"] = hindsight
        self._offline: Any = None
        self._priors: list[ExperienceReplay] = []
        self._shares: list[float] = []  # of those, among themselves
        if prior is not None:
            self._offline = for_each_member(prior, lambda member: agent.view(member, **options))
            self._priors = members_of(self._offline)
            self._shares = list(shares_of(prior))
        if isinstance(self._offline, Mix):
            self._offline.batch_size = batch_size
        self._views = {name: agent.view(buffer, **options) for name, buffer in buffers.items()}
        members = [*self._priors, *self._views.values()]
        self._mix = None if replay is None else Mix(members, batch_size=batch_size)
        if takeover_share and prior is not None and replay is None:
            self._offline = weighted_up(agent, prior, takeover_share, options) or self._offline
        self._prior_share = prior_share
        self._wants_errors = any(takes_priorities(view.sampler) for view in members)
        self._device = agent.device
        self._worker = None if agent.device.type == "cpu" else ThreadPoolExecutor(1, "lerobot_rl-batches")
        self._ahead: dict[bool, Future[_Drawn]] = {}  # the next batch, by whether it is an online one
        self._online: ExperienceReplay | Mix
        self._last: _Drawn

    @property
    def has_collected(self) -> bool:
        """Whether any collected step can be drawn."""
        return self._views["replay"].can_sample(1)

    def follow(self) -> None:
        """Catch up with the replay buffer. Call this after each write, and before the first online batch."""
        wait(self._ahead.values())
        if self._mix is not None:
            prior_steps = sum(map(len, self._priors))
            demonstrations = [*(prior_steps * share for share in self._shares), len(self._views["takeovers"])]
            total = sum(demonstrations)
            self._online = self._mix if total else self._views["replay"]
            if total:
                shares = [self._prior_share * size / total for size in demonstrations]
                self._mix.shares = [*shares, 1 - self._prior_share]

    def sample(self, online: bool) -> TensorDictBase:
        """A batch on the agent's device."""
        if self._worker is None:
            self._last = self._draw(online)
            return self._last.batch
        self._last = (self._ahead.get(online) or self._worker.submit(self._draw, online)).result()
        self._ahead = {online: self._worker.submit(self._draw, online)}
        return to_device(self._last.batch, self._device, pinned=True)

    def update_priorities(self, errors: torch.Tensor) -> None:
        """Of the last batch."""
        self._last.source.update_tensordict_priority(self._last.batch.set("td_error", errors.detach().cpu()))

    def state_dict(self) -> dict[str, Any]:
        wait(self._ahead.values())
        state: dict[str, Any] = {"shares": self._shares} if len(self._shares) > 1 else {}
        if self._mix is None or isinstance(self._offline, Mix):
            state["prior"] = self._offline.state_dict()
        if self._mix is not None:
            state["mix"] = self._mix.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An offline run's state also fits a run that goes on online."""
        saved, given = (_in_words(shares) for shares in (state.get("shares", []), self._shares))
        if saved != given:
            raise ConfigError(f"This run's dataset is {saved}, and it cannot resume with {given}.")
        if "mix" in state and self._mix is None:
            raise KeyError("online_steps")
        if "prior" in state:
            self._offline.load_state_dict(state["prior"])
        if "mix" in state and self._mix is not None:
            self._mix.load_state_dict(state["mix"])

    def _draw(self, online: bool) -> _Drawn:
        source = self._online if online else self._offline
        batch = source.sample()
        if self._wants_errors:  # which agents report for a batch with weights
            batch.setdefault(PRIORITY_WEIGHT, torch.ones(batch.shape))
        if not online:
            batch.set(DEMONSTRATION, torch.ones(batch.shape, dtype=torch.bool))
        elif source is self._mix:
            batch.set(DEMONSTRATION, batch["member"] <= len(self._priors))
        return _Drawn(batch.cpu().pin_memory() if self._device.type == "cuda" else batch, source)
