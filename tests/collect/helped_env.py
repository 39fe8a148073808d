"""An env with an operator of its own, who is reported in the words of each library that has one."""

import enum

import gymnasium
import numpy as np
import torch

Events = enum.Enum("Events", {"IS_INTERVENTION": "is_intervention", "RERECORD_EPISODE": "rerecord_episode"})
Numbered = enum.Enum("Numbered", ["IS_INTERVENTION", "RERECORD_EPISODE"])
THEIRS = np.float32([0.5])

STYLES = {
    "always": lambda on, again: {"is_intervention": on, "teleop_action": THEIRS, "rerecord_episode": again},
    "when set": lambda on, again: (
        ({"is_intervention": 1, "teleop_action": [0.5]} if on else {}) | ({"rerecord_episode": True} if again else {})
    ),
    "lerobot": lambda on, again: {
        Events.IS_INTERVENTION: on,
        "teleop_action": torch.tensor([[0.5]]),
        Events.RERECORD_EPISODE: again,
    },
    "enum": lambda on, again: {Numbered.IS_INTERVENTION: on, "teleop_action": THEIRS, Numbered.RERECORD_EPISODE: again},
    "both": lambda on, again: {"is_intervention": on, "intervene_action": THEIRS, "rerecord_episode": again},
    "serl": lambda on, again: ({"intervene_action": THEIRS} if on else {}) | {"rerecord_episode": again},
}


class Helped(gymnasium.Env):
    """Moves by the executed action for 6 steps. An operator drives steps 2 and 3, and discards the second attempt."""

    observation_space = gymnasium.spaces.Box(-99, 99, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, style="always"):
        self.report, self.attempts = STYLES[style], 0

    def reset(self, *, seed=None, options=None):
        self.time, self.place = 0, np.zeros(1, "f4")
        return self.place, {}

    def step(self, action):
        taken, self.time = self.time in (2, 3), self.time + 1
        self.place = self.place + (THEIRS if taken else action)
        self.attempts += self.time == 6
        discarded = self.time == 6 and self.attempts == 2
        return self.place, float(discarded), False, self.time == 6, self.report(taken, discarded)


def still(step):
    return step.set("action", torch.zeros(*step.shape, 1))
