"""`train_classifier`: learn from some episodes, set the threshold on others, and report on the rest."""

import dataclasses
import logging
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from tensordict import TensorDictBase

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.crop_resize import choose_crop_resize, resized_view, size_for
from lerobot_rl.agents.make import build_agent
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError, DatasetError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.episode import ACTION, EPISODE, SUCCESS
from lerobot_rl.training import reward
from lerobot_rl.training.checkpoints import Checkpoint
from lerobot_rl.training.learner import Learner
from lerobot_rl.training.metrics import MetricsLog
from lerobot_rl.training.options import ClassifierOptions, Schedule

log = logging.getLogger(__name__)

_ROLES = ("test", "threshold", "learn", "learn")  # dealt out in turn
_PICTURED = 6
_BEFORE_THE_END = {"checkpoints", "metrics.csv", "curves.png", "mistakes.png"}


class _OutcomeKey(NamedTuple):
    """The step at which a stretch of an episode looks most like success."""

    episode: int
    step: int
    confidence: float
    frames: np.ndarray  # its cameras, side by side


def train_classifier(
    dataset: ExperienceReplay,
    folder: durable.PathLike,
    *,
    false_positives: float = ClassifierOptions.false_positives,
    frames: int = ClassifierOptions.frames,
    doubt: int = ClassifierOptions.doubt,
    steps: int = ClassifierOptions.steps,
    seed: int = 0,
    device: str | torch.device = "auto",
    backbone: str | bool | None = ClassifierOptions.backbone,
    stages: int | None = None,
) -> dict[str, Any]:
    """Train a reward classifier on a dataset's cameras and `success` flags.

    Half of the episodes train it, a quarter set its threshold, and a quarter test it.

    Args:
        dataset: With at least four successful and four failed episodes.
        folder: A new one, for the classifier, its report `classifier.json` and `mistakes.png`.
        false_positives: The share of failed episodes that may count as successes. Confirming it takes about
            4 / `false_positives` failed episodes. With fewer, it warns, and sets the threshold above all that it saw.
        frames: How many in a row must look like success. If an env terminates by itself, its last frame decides.
        doubt: How many frames before an episode's first success count as neither, since nobody flags the very first.
        steps: The number of updates.
        seed: Of the split and the weights.
        device: "auto" is CUDA if there is one.
        backbone: True for ResNet-18, a Hub name or a folder, or None for a small CNN.
        stages: Keep only a ResNet's first stages. With the agent's backbone and stages, one pass serves both.

    Returns:
        The report: the `threshold`, and the test episodes that it got wrong.

    Example:
        ```python
        import numpy as np

        frames = np.zeros((80, 32, 32, 3), np.uint8)  # eight episodes, of which every other one ends in a bright frame
        success = np.arange(80) % 20 == 19
        next_frames = frames + np.uint8(255) * success[:, None, None, None]
        steps = {"observations": {"front": frames}, "next_observations": {"front": next_frames}}
        judged = lr.load_dataset(steps | {"actions": np.zeros((80, 2)), "success": success}, episode_length=10)
        report = lr.train_classifier(judged, "reward", steps=5, frames=1, doubt=0, backbone=None)
        ```
    """
    options = ClassifierOptions(
        false_positives=false_positives, frames=frames, doubt=doubt, steps=steps, backbone=backbone, stages=stages
    )
    folder = Path(folder).expanduser()
    check_unused(folder)
    schedule = Schedule(offline_steps=options.steps, checkpoint_every=options.steps, batch_size=128)
    roles = _deal(dataset, seed)
    spaces = Spaces.of_dataset(dataset)
    spaces = spaces.framed(choose_crop_resize(spaces, spaces.crop_resize)) if size_for(spaces) else spaces
    dataset = resized_view(spaces, dataset)
    if not (cameras := spaces.cameras):
        raise DatasetError(f"A reward classifier looks at cameras, and {dataset.root} has none.")

    def to_learn_from(episode: TensorDictBase) -> torch.Tensor:
        return ~_doubtful(episode, doubt) & (roles.get(int(episode[EPISODE][0])) == "learn")

    settings = {"hidden": [64], "lr": 1e-3, "backbone": backbone, "stages": stages}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        spaces = dataclasses.replace(spaces, schema=cameras | {ACTION: spaces.schema[ACTION]})
        agent, lessons = build_agent("classifier", spaces, device, settings), dataset.view(to_learn_from, seed=seed)
        agent.normalise_by(lessons)
        with durable.disk_errors(f"create {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        with durable.occupy(folder):
            check_unused(folder)
            shutil.rmtree(folder / "checkpoints", ignore_errors=True)  # of an attempt that was cut off
            Learner(agent, schedule, MetricsLog(folder), folder, prior=lessons).run(StopRequest())

    failed, *_ = _judge(agent, dataset, roles, "threshold", frames, doubt)
    threshold = _threshold([outcome_key.confidence for outcome_key in failed], false_positives)
    failed, successful, too_early = _judge(agent, dataset, roles, "test", frames, doubt)
    mistakes = {
        "false_successes": [outcome_key for outcome_key in failed if outcome_key.confidence > threshold],
        "missed_successes": [outcome_key for outcome_key in successful if outcome_key.confidence <= threshold],
        "early_successes": [outcome_key for outcome_key in too_early if outcome_key.confidence > threshold],
    }
    report: dict[str, Any] = {
        "threshold": threshold,
        "frames": frames,
        "failed_episodes": len(failed),
        "successful_episodes": len(successful),
    }
    report |= {name: [outcome_key.episode for outcome_key in outcome_keys] for name, outcome_keys in mistakes.items()}
    _draw(failed, successful, too_early, threshold, folder / "mistakes.png")
    durable.write_json(folder / reward.RECORD, {"format": reward.FORMAT, "version": reward.VERSION} | report)
    return report


def check_unused(folder: Path) -> None:
    """A classifier's folder must be new, empty, or what an attempt that was cut off has left."""
    present = {path.name for path in folder.glob("[!.]*")}
    if folder.is_file() or (present and not (present <= _BEFORE_THE_END and _is_unfinished(folder))):
        raise ConfigError(f"{folder} already holds something. Choose a new folder for the classifier.")


def _is_unfinished(folder: Path) -> bool:
    if any(folder.glob("checkpoints/[!.]*")):
        return Checkpoint.find(folder).agent["name"] == "classifier"
    return (folder / "checkpoints").is_dir()


def _deal(dataset: ExperienceReplay, seed: int) -> dict[int, str]:
    """Each episode's role, with successes and failures shared out alike."""
    successful, every = (set(view.episode_numbers()) for view in (dataset.view("success"), dataset))
    if min(len(successful), len(every - successful)) < len(_ROLES):
        raise DatasetError(
            f"A reward classifier needs at least {len(_ROLES)} successful and {len(_ROLES)} failed episodes, and "
            f"{dataset.root} has {len(successful)} and {len(every - successful)}."
        )
    generator = np.random.default_rng(seed)
    kinds = (generator.permutation(sorted(numbers)).tolist() for numbers in (successful, every - successful))
    return {number: _ROLES[turn % len(_ROLES)] for numbers in kinds for turn, number in enumerate(numbers)}


def _doubtful(episode: TensorDictBase, doubt: int) -> torch.Tensor:
    flags, steps = episode[SUCCESS][:, 0], torch.arange(len(episode))
    first = int(flags.int().argmax())  # 0 if there is none
    return (steps < first) & (steps >= first - doubt)


def _judge(
    agent: Agent, dataset: ExperienceReplay, roles: dict[int, str], role: str, frames: int, doubt: int
) -> tuple[list[_OutcomeKey], list[_OutcomeKey], list[_OutcomeKey]]:
    """Of failed episodes; of successful ones from when success is possible; and of those before then."""
    failed: list[_OutcomeKey] = []
    successful: list[_OutcomeKey] = []
    too_early: list[_OutcomeKey] = []
    for episode in agent.view(dataset.view(lambda steps: roles.get(int(steps[EPISODE][0])) == role)).episodes():
        confidence, flags = reward.confidence(agent, episode, frames), episode[SUCCESS][:, 0]
        possible = (flags | _doubtful(episode, doubt)).cummax(0).values
        for outcome_keys, stretch in ((successful, possible), (too_early if flags.any() else failed, ~possible)):
            if stretch.any():
                step = int(stretch.nonzero()[confidence[stretch].argmax()])
                seen = [episode["next", *key][step].permute(1, 2, 0).numpy() for key in agent.spaces.observations]
                height = max(map(len, seen))
                picture = np.hstack([np.pad(frame, ((0, height - len(frame)), (0, 0), (0, 0))) for frame in seen])
                outcome_keys.append(_OutcomeKey(int(episode[EPISODE][0]), step, float(confidence[step]), picture))
    return failed, successful, too_early


def _threshold(failed: list[float], false_positives: float) -> float:
    """A new failed episode passes the k-th highest of n with probability k / (n + 1). Never below even odds."""
    rank = math.floor(false_positives * (len(failed) + 1))
    if not rank:
        needed = len(_ROLES) * math.ceil(1 / false_positives - 1)
        log.warning("It takes about %d failed episodes to vouch for false_positives=%g.", needed, false_positives)
    return max(sorted(failed, reverse=True)[min(max(rank, 1), len(failed)) - 1], 0.0)


def _draw(
    failed: list[_OutcomeKey], successful: list[_OutcomeKey], too_early: list[_OutcomeKey], threshold: float, path: Path
) -> None:
    """The worst of each kind: mistakes in red, and then the closest calls."""
    figure = Figure(figsize=(2.4 * _PICTURED, 5.4), layout="constrained")
    kinds = {"Failed episodes": (failed, True), "Successes": (successful, False), "Before a success": (too_early, True)}
    grid = figure.add_gridspec(len(kinds))
    for number, (title, (outcome_keys, should_be_low)) in enumerate(kinds.items()):
        row = figure.add_subfigure(grid[number])
        row.suptitle(f"{title}; the threshold is {threshold:.1f}")
        worst = sorted(outcome_keys, key=lambda outcome_key: outcome_key.confidence, reverse=should_be_low)[:_PICTURED]
        for place, outcome_key in enumerate(worst, 1):
            axes, wrong = row.add_subplot(1, _PICTURED, place), (outcome_key.confidence > threshold) == should_be_low
            label = f"episode {outcome_key.episode}, step {outcome_key.step}: {outcome_key.confidence:.1f}"
            axes.set_title(label, fontsize=9, color="red" if wrong else "black")
            axes.imshow(outcome_key.frames)
            axes.set_axis_off()
    with durable.atomic_path(path) as draft:
        figure.savefig(draft, format="png", dpi=80)
