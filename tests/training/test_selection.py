"""Which policy the evidence of training episodes supports."""

import numpy as np
import pytest
from scipy import integrate, stats

from lerobot_rl.training.evidence import Evidence, chance_better
from lerobot_rl.training.selection import Selection


class Numbered:
    """Stands for an agent whose state is the number of its policy."""

    policy = 0

    def state_dict(self):
        return {"policy": self.policy}


def evidence(successes, failures):
    return Evidence(0, "", [1.0] * successes + [0.0] * failures, [0.0] * (successes + failures))


def try_out(selection, agent, outcomes):
    """Puts the agent's next policy on trial, unless the base is, until that is decided. Returns the episodes used."""
    if selection.on_trial is None:
        agent.policy += 1
        selection.begin_trial(agent.policy, "a policy")
    for count, outcome in enumerate(outcomes, 1):
        selection.on_trial.add(float(outcome), float(outcome))
        if selection.is_decided():
            selection.end_trial()
            return count
    return None


@pytest.mark.parametrize("counts", [(3, 7, 5, 5), (19, 1, 15, 5), (0, 0, 2, 1), (40, 0, 20, 0)])
def test_the_chance_for_successes_is_that_of_beta_posteriors(counts):
    ours, theirs = stats.beta(counts[0] + 1, counts[1] + 1), stats.beta(counts[2] + 1, counts[3] + 1)
    exact, _ = integrate.quad(lambda rate: ours.pdf(rate) * theirs.cdf(rate), 0, 1)
    assert chance_better(evidence(*counts[:2]), evidence(*counts[2:]), True) == pytest.approx(exact, abs=0.02)


def test_without_success_returns_decide_and_an_aided_episode_has_the_lowest():
    low, high = (Evidence(0, "", [0.0] * 12, list(np.linspace(start, start + 50, 12))) for start in (-900, -300))
    aided = Evidence(0, "", [0.0] * 12, [None] * 10 + [-250.0] * 2)
    assert chance_better(high, low, False) > 0.99
    assert chance_better(aided, high, False) < 0.05


def test_the_base_stays_until_another_policy_has_shown_itself_better():
    agent = Numbered()
    selection = Selection(agent, 20, lambda: True)
    assert try_out(selection, agent, [1, 0] * 20) == 20
    try_out(selection, agent, [1, 0] * 20)
    assert selection.best_state() == {"policy": 0} and "the base policy (10 of 20" in selection.in_words()
    assert try_out(selection, agent, [1] * 40) == 10
    try_out(selection, agent, [1, 0, 0] * 20)
    assert selection.best_state() == {"policy": 2} and "update 2 (10 of 10" in selection.in_words()


def test_a_policy_that_leads_in_its_trial_is_given_up_again_if_it_falls_behind():
    agent = Numbered()
    selection = Selection(agent, 20, lambda: True)
    try_out(selection, agent, [1, 0] * 10)
    try_out(selection, agent, [1] * 8 + [0] * 2)
    assert selection.on_trial is not None and selection.best_state() is None  # so the agent itself is saved
    restored = Selection(agent, 20, lambda: True)
    restored.load_state_dict(selection.state_dict(), agent.state_dict())
    try_out(restored, agent, [0] * 30)
    assert restored.best_state() == {"policy": 0}


@pytest.mark.parametrize(("later", "least", "most"), [(0.45, 0, 0.1), (0.9, 0.9, 1)])
def test_over_five_trials_a_worse_policy_is_rarely_chosen_and_a_better_one_nearly_always(later, least, most):
    random = np.random.default_rng(0)
    changed = []
    for _ in range(60):
        agent = Numbered()
        selection = Selection(agent, 20, lambda: True)
        for rate in [0.6] + [later] * 5:
            try_out(selection, agent, random.random(40) < rate)
        changed.append(selection.best_state() != {"policy": 0})
    assert least <= np.mean(changed) <= most
