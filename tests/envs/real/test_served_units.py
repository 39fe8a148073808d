"""A policy server has no statistics by which to tell its units."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from tests import fake_lerobot


class SixJoints(fake_lerobot.Client):
    """Asks for 5° at each."""

    def __init__(self, server, config):
        super().__init__(server, config)
        state = SimpleNamespace(name=fake_lerobot.STATE, shape=(6,), dtype="float32", kind="tensor", names=())
        self.capabilities.features = (state,)
        self.capabilities.action_feature = SimpleNamespace(name="action", shape=(6,), names=())

    def infer(self, request, cancelled):
        return SimpleNamespace(canonical_actions=torch.full((8, 6), 5.0))


def test_a_served_policy_moves_an_arm_only_in_units_that_were_given(rig, closing, tmp_path, monkeypatch):
    monkeypatch.setattr("lerobot_rl.agents.lerobot.served._sessions", weakref.WeakValueDictionary())
    monkeypatch.setattr(fake_lerobot, "Client", SixJoints)
    fake_lerobot.install(monkeypatch)
    (tmp_path / "served.yaml").write_text("endpoint: tcp/127.0.0.1:7447\ndeployment: lift\n")
    agent = lr.load_agent(tmp_path / "served.yaml")
    emulator, reach = rig("koch")
    options = reach | {"like": agent, "reset_pause": 0, "max_steps": 30, "hold": True}

    with pytest.raises(lr.LeRobotRLError, match="does not say its units"):
        list(lr.rollout(closing(lr.make_env("robot", **options)), agent.policy))
    assert not any(servo["torque"] for servo in emulator.servos.values())

    list(lr.rollout(closing(lr.make_env("robot", **options, units="degrees")), agent.policy))
    assert np.degrees(emulator.mechanism.angles[:5]) == pytest.approx([5] * 5, abs=1)
