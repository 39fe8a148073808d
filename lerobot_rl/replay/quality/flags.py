"""From the episodes' measures to their flags, each with its reason.

An episode stands out if a measure is both some robust deviations from the median of its task and some ratio of it; each
rule below gives its two numbers. Each entry is measured in its own range, so units do not matter. Dropped episodes
still count towards what is usual, so dropping the flagged ones flags no others. Depth and point maps are not judged.
"""

import collections
import json
from collections.abc import Callable, Mapping

import numpy as np

from lerobot_rl.replay.quality.duplicates import originals
from lerobot_rl.replay.quality.measures import Measures
from lerobot_rl.replay.quality.peers import Peers
from lerobot_rl.replay.quality.steps import Entries

FLAGS = ("idle", "jerky", "frozen", "black", "long", "short", "duplicate", "outlier")
BITS = {flag: 1 << place for place, flag in enumerate(FLAGS)}
MEASURES = ("idle", "jerk", "frozen", "black", "reach", "mismatch")
"""The table's columns."""

_FROZEN_STEPS = 8  # or a sixth of a shorter episode
_PAUSE_SHARE = 0.12  # of the usual length, unless six times the shortest wait is less
_UNNOTICED = 0.0005  # a jerk, as a share of a range


NO_VERDICTS: dict[str, np.ndarray] = {
    "measures": np.empty((0, len(MEASURES)), np.float32),
    "bits": np.empty(0, np.uint8),
    "reasons": np.frombuffer(b"[]", np.uint8),
    "originals": np.empty(0, np.int64),
}


def judge(measures: Measures, tasks: np.ndarray, entries: Entries, least: int) -> dict[str, np.ndarray]:
    """`measures` also has each episode's `thumbnails`, and whether it `is_whole`. `least` steps make a pause.

    Returns:
        For each episode its `measures`, as the table shows them; the `bits` of its flags; and in `originals` the
        place of the first episode that it repeats, or its own. No bit says "duplicate", since which of some equal
        episodes is one depends on which are dropped. `reasons` is for `reasons_in`.
    """
    judging = _Judging(measures, Peers(tasks), entries, least)
    steps = measures["steps"]
    columns = {
        "idle": judging.idle() / steps,
        "jerk": judging.jerky(),
        "frozen": judging.frozen() / steps,
        "black": judging.black() / steps,
    }
    judging.lengths()
    columns["reach"] = judging.reach()
    columns["mismatch"] = judging.mismatch()
    judging.path()
    reasons = ["; ".join(judging.reasons[place]) for place in np.flatnonzero(judging.bits).tolist()]
    return {
        "measures": np.stack([columns[name] for name in MEASURES], 1).astype(np.float32),
        "bits": judging.bits,
        "reasons": np.frombuffer(json.dumps(reasons).encode(), np.uint8),
        "originals": originals(measures),
    }


def reasons_in(verdicts: Mapping[str, np.ndarray]) -> list[str]:
    """Of the episodes that have any bit."""
    return json.loads(verdicts["reasons"].tobytes())


class _Judging:
    """Each rule flags what stands out, and returns the measure that the table shows."""

    def __init__(self, measures: Measures, peers: Peers, entries: Entries, least: int) -> None:
        self._measures = measures
        self._peers = peers
        self._entries = entries
        self._least = least
        self._steps = measures["steps"]
        self._usual_steps = peers.usual(self._steps)
        # Where few episodes tell what is usual for many entries, one entry of any episode stands out by chance.
        self._doubt = 1 + max(15, entries.width) / len(self._steps)
        self.bits = np.zeros(len(self._steps), np.uint8)
        self.reasons: dict[int, list[str]] = collections.defaultdict(list)

    def idle(self) -> np.ndarray:
        """A pause of a stricter kind must also be longer than the usual one of the loosest."""
        usual_pause = usual_share = np.zeros(len(self._steps))
        for pause, steps in zip(self._measures["pause"].T[::-1], self._measures["idle"].T[::-1], strict=True):
            usual_pause = self._pause(pause, usual_pause)
            usual_share = self._idle_share(steps / self._steps, usual_share)
        return self._measures["idle"][:, -1]

    def jerky(self) -> np.ndarray:
        jerks = self._measures["jerk"]
        ratios = np.ones(len(jerks))
        if jerks.size:
            # An entry counts for no less than a usual one, so that one that is seldom used does not decide.
            jerks = np.maximum(jerks, np.median(np.median(jerks, axis=0)) * 0.7) + _UNNOTICED
            ratios = self._shake(np.exp(np.log(jerks).mean(1)), "the action shakes", 1.35)
            ratio = max(2, np.log(jerks.shape[1]))  # of many entries, one stands out by chance
            for entry, of_entry in enumerate(jerks.T):
                self._shake(of_entry, f"action[{entry}] shakes", ratio, deviations=4)
        actions, states, bursts = self._measures["shake"].T + 4 * _UNNOTICED
        self._shake(actions, "the action shakes", 1.6)
        self._shake(states, "the state shakes", 2)
        self._shake(bursts, "at its worst the action shakes", 2.5)
        return ratios

    def frozen(self) -> np.ndarray:
        names = np.array(self._entries.names or [""], object)[self._measures["stuck_at"]]
        entry, key = self._measures["stuck"].T
        shortest = np.clip(self._steps // 6, 3, _FROZEN_STEPS)
        self._stuck(key, names[:, 1], shortest)
        self._stuck(entry, names[:, 0], np.maximum(shortest, 0.4 * self._steps))
        for place, camera in enumerate(self._entries.cameras):
            name = np.full(len(key), f"camera '{camera[-1]}'", object)
            self._stuck(self._measures["repeat"][:, place], name, shortest)
            self._stuck(self._measures["alike"][:, place], name, np.maximum(shortest, self._steps // 8))
        return np.maximum(key, self._measures["repeat"].max(1, initial=0))

    def black(self) -> np.ndarray:
        for place, camera in enumerate(self._entries.cameras):
            self._black(camera[-1], *(self._measures[name][:, place] for name in _OF_BRIGHTNESS))
        return self._measures["black"].max(1, initial=0)

    def lengths(self) -> None:
        """Less of a difference is enough if the episode is also slow, or stops before the others' end."""
        steps = self._steps
        usual = self._usual_steps

        def length(at: int) -> str:
            return f"{steps[at]:,} steps (usually {usual[at]:,.0f})"

        is_slow = self._peers.standing(self._measures["pace"], deviations=2.5, ratio=1.7, slack=1e-6).is_low
        self._flag("long", self._peers.standing(steps, deviations=2.3, ratio=1.5, slack=1).is_high, length)
        self._flag("long", is_slow & (steps > 1.25 * usual), lambda at: f"{length(at)}, and it moves slowly")
        is_whole = self._measures["is_whole"]
        is_unfinished = self._peers.standing(self._measures["ending"], deviations=3, ratio=1.6, slack=1).is_high
        is_unfinished &= is_whole & (1.15 * steps < usual)
        self._flag("short", self._peers.standing(steps, deviations=2.7, ratio=1.5, slack=1).is_low & is_whole, length)
        self._flag("short", is_unfinished, lambda at: f"{length(at)}, and it ends where others do not")

    def reach(self) -> np.ndarray:
        beyond, offsets = self._measures["reach"].T
        names = np.array(self._entries.names or [""], object)[self._measures["reach_at"]]
        is_far = self._peers.standing(beyond, deviations=3.5, ratio=1.5, slack=1).is_high & (beyond > self._doubt / 2)
        self._flag("outlier", is_far, lambda at: f"{names[at, 0]} is {beyond[at]:.2g} usual ranges out of its range")
        doubt = 1 + 15 / len(offsets)  # in the spreads themselves
        is_off = self._peers.standing(offsets, deviations=3, ratio=2.2, slack=1).is_high & (offsets > 4.5 * doubt)
        self._flag("outlier", is_off, lambda at: f"the mean of {names[at, 1]} is {offsets[at]:.2g} deviations off")
        return beyond

    def mismatch(self) -> np.ndarray:
        means, worst = self._measures["mismatch"].T
        is_unexplained = (self.bits & (BITS["idle"] | BITS["jerky"] | BITS["frozen"])) == 0
        usual, is_high, _ = self._peers.standing(means, deviations=4, ratio=2, slack=0.05)
        ratios = (means + 0.05) / (usual + 0.05)
        is_high &= ratios > 1 + self._doubt + 10 / len(ratios)  # a fit to few episodes suits some of them too well
        reason = "the state strays from what the actions do {:.2g} times as far as usual"
        self._flag("outlier", is_high & is_unexplained, lambda at: reason.format(ratios[at]))
        jumps = self._peers.standing(worst, deviations=4, ratio=3, slack=1).is_high
        self._flag("outlier", jumps & is_unexplained, lambda at: f"the state jumps by {worst[at]:.2g} usual steps")
        return ratios

    def path(self) -> None:
        """Only where nothing else explains it, since any pause or cut shifts the rest of a path in time."""
        sketch = self._measures["sketch"]
        distances = np.linalg.norm(sketch - np.median(sketch[:: len(sketch) // 4096 + 1], axis=0), axis=1)
        usual, is_far, _ = self._peers.standing(distances, deviations=3.5, ratio=1.7, slack=0.05)
        reason = "its path is {:.2g} ranges from the median one (usually {:.2g})"
        is_far &= (self.bits == 0) & (distances > 0.5 + 3 / len(sketch))
        self._flag("outlier", is_far, lambda at: reason.format(distances[at], usual[at]))

    def _pause(self, steps: np.ndarray, unremarkable: np.ndarray) -> np.ndarray:
        usual, is_high, _ = self._peers.standing(steps, deviations=3, ratio=2, slack=self._least / 2)
        is_high &= steps > unremarkable
        is_high &= steps - usual >= np.minimum(_PAUSE_SHARE * self._usual_steps, 6 * self._least)
        self._flag("idle", is_high, lambda at: f"a pause of {steps[at]:,} steps (usually {usual[at]:,.0f})")
        return np.maximum(usual, unremarkable)

    def _idle_share(self, shares: np.ndarray, unremarkable: np.ndarray) -> np.ndarray:
        usual, is_high, _ = self._peers.standing(shares, deviations=3.5, ratio=1.6, slack=0.3)
        is_high &= shares > unremarkable
        self._flag("idle", is_high, lambda at: f"still at {shares[at]:.0%} of its steps (usually {usual[at]:.0%})")
        return np.maximum(usual, unremarkable)

    def _shake(self, jerks: np.ndarray, words: str, ratio: float, deviations: float = 3.5) -> np.ndarray:
        usual, is_high, _ = self._peers.standing(jerks, deviations=deviations, ratio=ratio, slack=0)
        ratios = jerks / usual
        self._flag("jerky", is_high, lambda at: f"{words} {ratios[at]:.3g} times as much as usual")
        return ratios

    def _stuck(self, steps: np.ndarray, names: np.ndarray, shortest: np.ndarray) -> None:
        usual, is_high, _ = self._peers.standing(steps, deviations=3.5, ratio=2, slack=1)
        reason = "{} stays the same for {:,} steps while the rest moves (usually {:,.0f})"
        self._flag("frozen", is_high & (steps >= shortest), lambda at: reason.format(names[at], steps[at], usual[at]))

    def _black(
        self, camera: str, black: np.ndarray, darkest: np.ndarray, brightest: np.ndarray, damaged: np.ndarray
    ) -> None:
        self._flag("black", damaged > 0, lambda at: f"camera '{camera}' cannot be decoded")
        usual = self._peers.usual(black)
        lit = self._peers.usual(brightest)
        is_black = (black >= np.minimum(2 * usual + 2, self._steps)) & (3.0 * darkest < lit)
        self._flag("black", is_black, lambda at: f"camera '{camera}' shows nothing at {black[at]:,} steps")

    def _flag(self, flag: str, chosen: np.ndarray, reason: Callable[[int], str]) -> None:
        """The first reason for a flag is the one that is given."""
        for place in np.flatnonzero(chosen & (self.bits & BITS[flag] == 0)).tolist():
            self.reasons[place].append(f"{flag}: {reason(place)}")
        self.bits[chosen] |= BITS[flag]


_OF_BRIGHTNESS = ("black", "darkest", "brightest", "damaged")
