"""How far a learner has come, as its operators are told."""

import dataclasses
import enum


class Activity(enum.StrEnum):
    PREPARING = "preparing"
    OFFLINE = "offline"  # the updates that come before any collection
    UPDATING = "updating"
    WAITING = "waiting"  # for steps, having made every update that the replay ratio allows
    SCORING = "scoring"
    SAVING = "saving"  # every update is made


@dataclasses.dataclass(frozen=True)
class Progress:
    """`activity` is an `Activity`, or a newer learner's own word.

    Attributes:
        updates_due: The count of updates at which this activity ends.
        episodes: How many its buffer has been given, and so the number that the next one gets.
    """

    activity: str = Activity.PREPARING
    updates: int = 0
    updates_due: int = 0
    updates_per_s: float = 0.0
    env_steps: int = 0
    online_steps: int = 0
    episodes: int = 0

    def __str__(self) -> str:
        """What follows "The learner is"."""
        count = f"{self.updates:,} of {self.updates_due:,}"
        rate = f"{self.updates_per_s:.3g}" if self.updates_per_s < 10 else f"{self.updates_per_s:,.0f}"
        texts: dict[str, str] = {
            Activity.PREPARING: "getting ready",
            Activity.OFFLINE: f"at offline update {count} ({rate} updates/s)",
            Activity.UPDATING: f"at update {count} ({rate} updates/s)",
            Activity.WAITING: "idle, waiting for steps",
            Activity.SCORING: "evaluating the policy",
            Activity.SAVING: "finishing",
        }
        return texts.get(self.activity, self.activity)
