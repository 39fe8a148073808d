"""An imitating agent's loss on episodes that it does not learn from."""

import contextlib
from collections.abc import Iterator

import torch

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.make import name_of
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.mix import Dataset, for_each_member

VALIDATION_LOSS = "validation_loss"
_BATCHES = 4


def hold_out(dataset: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """The episodes to learn from, and the others. They are the same in every run on this dataset."""
    training, held_out = dataset.split(share)
    if not (len(training) and len(held_out)):
        raise ConfigError(
            f"validation={share:g} of {dataset.num_episodes} episodes leaves none on one side. Choose another share."
        )
    return training, held_out


def check_validates(agent: Agent) -> None:
    if not callable(getattr(agent, "loss_on", None)):
        raise ConfigError(
            f"validation needs an agent with a loss_on(batch), as bc and flow have; not {name_of(agent)}."
        )


class Validation:
    """Every call has the same batches and the same random draws, so the loss moves only as the weights do."""

    def __init__(self, agent: Agent, held_out: Dataset, batch_size: int) -> None:
        self._loss_on = agent.loss_on  # type: ignore[attr-defined]
        with _fixed_draws():
            view = for_each_member(held_out, lambda member: agent.view(member, seed=0))
            self._batches = [view.sample(batch_size).exclude("next").to(agent.device) for _ in range(_BATCHES)]

    def __call__(self) -> dict[str, float]:
        with _fixed_draws(), torch.no_grad():
            return {VALIDATION_LOSS: torch.stack([self._loss_on(batch) for batch in self._batches]).mean().item()}


@contextlib.contextmanager
def _fixed_draws() -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
