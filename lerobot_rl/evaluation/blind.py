"""Playing a blind trial: every policy from each start, in an order that only the ledger knows."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Sequence

from torchrl.envs import EnvBase
from tqdm.auto import tqdm

from lerobot_rl.collect.loop import LoopOptions
from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.rollout import episode_seeds
from lerobot_rl.envs.traits import is_attended, is_hardware, reports_success
from lerobot_rl.envs.wrappers.intervention import operator_has_left
from lerobot_rl.evaluation.ledger import VIDEOS, Ledger
from lerobot_rl.evaluation.protocol import EvalProtocol
from lerobot_rl.evaluation.scores import play_trials
from lerobot_rl.evaluation.trials import Trial
from lerobot_rl.evaluation.videos import Filming
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.metadata import Task

_LOOKS = 50  # for a winner; past this many starts they thin out, so that the time for them grows as the trial does


@dataclasses.dataclass(kw_only=True)
class BlindTrial:
    """Each turn is one episode of the rollout loop, with its start's seed.

    Attributes:
        policies: In the order of the ledger's names.
        filmed: The number of starts whose episodes have videos.
        until_winner: Stop at the first start after which there is one.
        showing_start: Goes around a turn, with the number of the episode whose start a person is to match.
    """

    env: EnvBase
    policies: Sequence[Policy | None]
    ledger: Ledger
    replay: ExperienceReplay
    starts: int
    seed: int
    max_steps: int | None
    task: Task | None
    filmed: int
    until_winner: bool
    protocol: EvalProtocol = dataclasses.field(default_factory=EvalProtocol)
    showing_start: Callable[[int], contextlib.AbstractContextManager] = contextlib.nullcontext

    def play(self) -> None:
        """The turns that are left, or until the operator stops."""
        ledger = self.ledger
        count = len(self.policies)
        is_watched = is_hardware(self.env) or is_attended(self.env)
        awaits_winner = self.until_winner or is_watched
        seeds = itertools.islice(episode_seeds(self.seed), ledger.whole_starts, self.starts)
        with tqdm(None, "Trials", count * self.starts, False, initial=ledger.turn, disable=None) as progress:
            for start, seed in enumerate(seeds, ledger.whole_starts):
                if awaits_winner and self._has_winner(start):
                    if self.until_winner:
                        return
                    _say("The trials so far show a winner. You may stop now.")
                    awaits_winner = False
                while ledger.whole_starts == start:
                    turn = ledger.turn
                    with self._announced(turn) if is_watched else contextlib.nullcontext():
                        self._play_turn(turn, seed)
                    if ledger.turn == turn or operator_has_left(self.env):
                        return
                    progress.update()

    def _has_winner(self, starts: int) -> bool:
        return starts % max(starts // _LOOKS, 1) == 0 and self.ledger.standings()["winner"] is not None

    def _announced(self, turn: int) -> contextlib.AbstractContextManager:
        count = len(self.policies)
        start, position = divmod(turn, count)
        earlier = [row["episode"] for row in self.ledger.rows if row["turn"] >= start * count]
        text = f"Start {start + 1} of {self.starts}, trial {position + 1} of {count}."
        if is_hardware(self.env):
            text += " Put the scene exactly as it was at this start." if earlier else " Set a new scene, and mark it."
        _say(text)
        return self.showing_start(earlier[0]) if earlier else contextlib.nullcontext()

    def _play_turn(self, turn: int, seed: int) -> None:
        env = self.env
        number = self.replay.episodes_written
        is_filmed = turn // len(self.policies) < self.filmed
        filming = Filming(env, self.ledger.folder / VIDEOS, int(is_filmed), None, keep_first=False, first_name=number)
        options = LoopOptions(
            num_episodes=1, seed=seed, max_steps=self.max_steps, replay=self.replay, task=self.task, outcomes_only=True
        )

        def keep(row: Trial) -> None:
            if is_filmed and not row["video"]:  # the env cannot be drawn, which is said once
                self.filmed = 0
            self.ledger.add(row | {"episode": number, "env_judges": reports_success(env) and not is_hardware(env)})

        play_trials(env, self.policies[self.ledger.player_at(turn)], options, self.protocol, filming, keep)


def _say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)
