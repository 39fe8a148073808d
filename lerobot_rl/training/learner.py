"""The one learner loop."""

import collections
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm.auto import tqdm

from lerobot_rl.agents.registry import Agent
from lerobot_rl.errors import TrainingError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Mix
from lerobot_rl.training.checkpoints import Checkpoint, Recipe
from lerobot_rl.training.metrics import Metrics

Evaluate = Callable[[Checkpoint], dict[str, float]]

_TABLE_SECONDS = 5.0


def learn(
    agent: Agent,
    data: ExperienceReplay | Mix,
    recipe: Recipe,
    folder: Path,
    *,
    steps: int,
    log_every: int,
    checkpoint_every: int,
    evaluate: Evaluate | None = None,
) -> Checkpoint:
    """Update `steps` times, logging means over each `log_every`. Returns the last checkpoint, which is evaluated."""
    metrics = Metrics(folder)
    recent: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
    logged_at = written_at = time.monotonic()
    with tqdm(range(1, steps + 1), "Training", unit=" updates", mininterval=0.5) as progress:
        for step in progress:
            batch = data.sample()
            for name, value in agent.update(batch).items():
                recent[name].append(value)
            data.update_tensordict_priority(batch)

            saving = step % checkpoint_every == 0 or step == steps
            if saving or step % log_every == 0:
                means, now = _finite_means(recent, step), time.monotonic()
                metrics.log(step, means | {"updates_per_s": len(next(iter(recent.values()))) / (now - logged_at)})
                progress.set_postfix(means, refresh=False)
                recent.clear()
                logged_at = now
                if saving or now - written_at > _TABLE_SECONDS:
                    metrics.write_table()
                    written_at = now
            if saving:
                if not all(weights.isfinite().all() for weights in agent.policy.parameters()):
                    raise TrainingError(f"The policy's weights are not finite after update {step}. Lower the lr.")
                loop = {"step": step, "random": torch.get_rng_state(), "data": data.state_dict()}
                checkpoint = Checkpoint.save(folder, step, recipe, agent, loop)
                metrics.draw_curves()
    if evaluate:
        metrics.log(steps, evaluate(checkpoint))
        metrics.write_table()
        metrics.draw_curves()
    return checkpoint


def _finite_means(recent: dict[str, list[torch.Tensor]], step: int) -> dict[str, float]:
    """Values stay on their device until now, so that an update never waits for one."""
    means = {name: torch.stack(values).mean() for name, values in recent.items()}
    for name, mean in means.items():
        if not mean.isfinite():
            raise TrainingError(f"'{name}' stopped being finite by update {step}, so nothing was saved. Lower the lr.")
    return {name: mean.item() for name, mean in means.items()}
