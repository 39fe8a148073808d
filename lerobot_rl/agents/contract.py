"""What a policy is told by the rollout loop, and what it can ask of it."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential

from lerobot_rl.errors import check_count
from lerobot_rl.replay.sampling.gather import INDEX, IS_INIT
from lerobot_rl.spec.episode import Key

HANDED_BACK: Key = ("handed_back",)  # an operator drove the step before this one
REAL_TIME: Key = ("real_time",)  # present if the env is hardware, which does not wait for a policy
HOLDING_ACTION: Key = ("holding_action",)  # what would keep that hardware still, if its env says
TRAINED_ON = "trained_on"  # the attribute in which an agent's policy has the `DataSpec` of its observations and actions


class Proposal(NamedTuple):
    """What a policy's `propose` makes of `[N]` steps. It depends on nothing but those steps."""

    features: torch.Tensor  # [N, size]
    actions: torch.Tensor  # [N, chunk, ...]: those that it would play before planning again, as the env takes them


class Move(NamedTuple):
    """What a policy's `move` makes of the next step of N episodes."""

    action: torch.Tensor  # [N, size]
    proposed: torch.Tensor  # the same, unless it is held
    is_held: bool = False  # it has no chunk to play, so the action only keeps the robot still


def must_replan(steps: TensorDictBase) -> torch.Tensor | None:
    """For each of `[N]` steps, whether what was planned before it is void. None if nothing says where episodes start.

    TorchRL's own loops set no `is_init` without an `InitTracker`, so a `step_count` of 0 counts too. A sampled batch
    has both, but its steps do not follow those of the last call.
    """
    if steps.get(INDEX, None) is not None:
        return None
    count = steps.get("step_count", None)
    signs = [steps.get(IS_INIT, None), steps.get(HANDED_BACK, None), None if count is None else count == 0]
    given = [sign.reshape(-1).cpu() for sign in signs if sign is not None]
    return torch.stack(given).any(0) if given else None


def history_of(policy: object) -> int | None:
    """How many of the latest observations a policy asks for."""
    length = getattr(policy, "observation_history", None)
    return None if length is None else check_count("observation_history", length)


def is_same_in_batches(policy: object) -> bool:
    """Whether a policy says that, when it is scored, it acts for each env of a batch as it would for that env alone."""
    return getattr(policy, "is_same_in_batches", False) is True


def stores_proposals(policy: object) -> bool:
    """Whether, as a base, a policy is only asked for its next `move`. Otherwise it is also run over stored steps."""
    return getattr(policy, "stores_proposals", False) is True


def stored_outputs(policy: object) -> tuple[Key, ...]:
    """What a policy asks to have stored with each step, beside its action."""
    return tuple(getattr(policy, "stored_outputs", ()))


def prepare(policy: object) -> None:
    """Have a policy load or connect to what it needs, before anything moves."""
    prepare_to_act = getattr(policy, "prepare_to_act", None)
    if prepare_to_act:
        prepare_to_act()


def resets_of(policy: object) -> list[Callable[[], object]]:
    """A `reset` that needs arguments is another library's, and means something else."""
    if not callable(reset := getattr(policy, "reset", None)):
        parts = policy.module if isinstance(policy, TensorDictSequential) else []
        return [
            reset
            for part in (parts.values() if isinstance(parts, torch.nn.ModuleDict) else parts)
            for reset in resets_of(part)
        ]
    try:
        inspect.signature(reset).bind()
    except TypeError:
        return []
    return [reset]
