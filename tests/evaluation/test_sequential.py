"""The interval holds at every look, and the report calls a winner no more often than it says."""

import collections

import numpy as np
import pytest

from lerobot_rl.evaluation.sequential import confidence_sequence
from lerobot_rl.evaluation.standings import Standings
from lerobot_rl.evaluation.trials import MARKS


def differences(random, first, second, starts):
    return (random.random(starts) < first) * 1.0 - (random.random(starts) < second)


def rows(outcomes):
    """s and f are outcomes, ? is unjudged, and a is a success with help."""
    named = {"s": "success", "f": "failure", "?": "unjudged", "a": "success"}
    return [
        dict.fromkeys(MARKS, False)
        | {"outcome": named[each], "success": each == "s", "aided": each == "a", "sum_reward": float(each in "sa")}
        for each in outcomes
    ]


def test_over_every_run_of_wins_and_losses_equal_policies_give_a_winner_at_most_one_time_in_twenty():
    """Exactly, and not by sampling. At a risk of a half, 9 starts are enough to use over half of it."""
    called = collections.Counter()
    for pattern in range(2**9):
        signs = [1 if pattern >> place & 1 else -1 for place in range(9)]
        for risk in (0.05, 0.5):
            called[risk] += bool((confidence_sequence(signs, risk)[:, 0] >= 0).any()) / 2**9
    assert 0 < called[0.05] <= 0.025
    assert 0.125 < called[0.5] <= 0.25


@pytest.mark.parametrize(("first", "second"), [(0.5, 0.5), (0.85, 0.6), (0.02, 0.97)])
def test_the_true_difference_is_inside_at_every_look(first, second):
    random = np.random.default_rng(0)
    looks = np.array([confidence_sequence(differences(random, first, second, 60), 0.2) for _ in range(100)])
    truth = round(first - second, 6)
    missed = ((looks[..., 0] >= truth) | (looks[..., 1] <= truth)).any(1)
    assert missed.mean() <= 0.2
    assert np.median(looks[:, -1, 1] - looks[:, -1, 0]) < 0.5


def test_60_is_told_from_85_percent_within_fifty_starts_about_half_the_time():
    random = np.random.default_rng(0)
    called = np.array([confidence_sequence(differences(random, 0.85, 0.6, 50))[-1, 0] >= 0 for _ in range(100)])
    assert called.mean() > 0.45


def test_help_never_makes_a_winner():
    standings = Standings({"rescued": rows("sa" * 15), "alone": rows("ss" * 15)})
    assert standings["winner"] == "alone"
    assert standings["policies"]["rescued"]["pc_success"] == 50
    assert "15 aided" in str(standings)


def test_an_unjudged_trial_is_no_failure_and_takes_its_start_out_of_that_pair_only():
    standings = Standings({"a": rows("s?" * 15), "b": rows("ss" * 15), "c": rows("ff" * 15)})
    assert [(pair["starts"], pair["better"]) for pair in standings["differences"]] == [(15, None), (15, "a"), (30, "b")]
    assert standings["policies"]["a"]["left_out"] == {"unjudged": 15}
    assert standings["winner"] is None


def test_more_pairs_share_the_risk():
    two = {"a": rows("s" * 9), "b": rows("f" * 9)}
    assert Standings(two)["winner"] == "a"
    assert Standings(two | {"c": rows("f" * 9)})["winner"] is None


def test_a_winner_that_later_trials_contradict_is_withdrawn():
    standings = Standings({"a": rows("s" * 10 + "f" * 30), "b": rows("f" * 10 + "s" * 30)})
    (pair,) = standings["differences"]
    assert standings["winner"] != "a"
    assert pair["interval"][0] <= pair["difference"] <= pair["interval"][1]


def test_nothing_judged_gives_no_rate():
    standings = Standings({"a": rows("??"), "b": rows("??")})
    assert standings["policies"]["a"]["pc_success"] is None
    assert "no start counts" in str(standings)
