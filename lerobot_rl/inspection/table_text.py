"""The table of episodes in words, for `inspect` and for Jupyter."""

from typing import TYPE_CHECKING

from lerobot_rl.errors import number_ranges
from lerobot_rl.replay.quality.flags import FLAGS
from lerobot_rl.spec.episode import Outcome

if TYPE_CHECKING:
    import pandas as pd


def success_rate(table: "pd.DataFrame") -> str:
    """Among the judged episodes: an unjudged one is no failure."""
    successes, failures, unjudged = ((table["outcome"] == each.value).sum() for each in Outcome)
    if not successes + failures:
        return "no episode is judged"
    rate = f"{successes / (successes + failures):.1%}"
    return (
        f"{rate} of {successes + failures:,} judged episodes; {unjudged:,} unjudged"
        if unjudged
        else f"{rate} of episodes"
    )


def flagged(table: "pd.DataFrame") -> "pd.DataFrame":
    return table[table["why"] != ""]


def episodes_by_flag(table: "pd.DataFrame") -> dict[str, str]:
    """For each flag that any episode has, how many do, and which."""
    flags = flagged(table)["flags"].explode()
    numbers = {flag: flags.index[flags == flag].tolist() for flag in FLAGS}
    return {flag: f"{len(each):,} ({number_ranges(each)})" for flag, each in numbers.items() if each}
