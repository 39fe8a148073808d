"""An agent, an env, a sampler, a reader and an exporter, each added as a user would: with public names alone."""

import ast
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import lerobot_rl as lr

STATE = ("observation", "state")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_this_file_uses_no_private_name():
    nodes = list(ast.walk(ast.parse(Path(__file__).read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert not [node.module for node in nodes if isinstance(node, ast.ImportFrom) and "lerobot_rl" in node.module]
    assert {node.attr for node in attributes if getattr(node.value, "id", None) == "lr"} <= {*lr.__all__, "__all__"}
    assert {node.attr for node in attributes if node.attr.startswith("_")} <= {"__init__", "__all__"}


class Slider(gymnasium.Env):
    """A point that must come to the origin."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, gain=0.3):
        self.gain = gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(0.5, 1, 1).astype("f4")
        self.steps = 0
        return self.place, {"success": False}

    def step(self, action):
        self.place = self.place + self.gain * action
        self.steps += 1
        success = bool(abs(self.place[0]) < 0.1)
        return self.place, float(success), success, self.steps == 12, {"success": success}


class Linear(lr.Agent):
    needs_rewards = False

    def __init__(self, spaces, device, rate: float = 0.0):
        super().__init__(spaces, device)
        self.policy = TensorDictModule(torch.nn.Linear(1, 1, device=device), [STATE], ["action"])
        self.optimiser = torch.optim.SGD(self.policy.parameters(), rate)

    @classmethod
    def defaults(cls, spaces, schedule):
        return {"batch_size": 24, "agent.rate": 150 / schedule.offline_steps}

    def update(self, batch):
        loss = (self.policy.module(batch[STATE]) - batch["action"]).square().mean()
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return {"loss": loss, "size": len(batch)}


def test_an_agent_with_its_own_defaults_learns_an_env_from_its_expert():
    lr.register_env("slider", Slider, expert=lambda state: -state)
    lr.register_agent("linear", Linear)
    env = {"id": "slider", "gain": 0.25}
    dataset = {"name": "scripted", "count": 10}
    run = lr.train("linear", env, dataset, offline_steps=300, eval={"episodes": 5, "videos": 0}, output_dir="run")
    assert run.scores["pc_success"] == 100
    assert run.metrics[0]["size"] == 24
    assert lr.load_agent("run").optimiser.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("register", [lr.register_agent, lr.register_env, lr.register_exporter])
def test_none_of_ours_can_be_replaced(register):
    name = {lr.register_agent: "sac", lr.register_env: "so101_lift", lr.register_exporter: "xarm"}[register]
    with pytest.raises(lr.LeRobotRLError, match="one of our own"):
        register(name, Slider)


def read_log(path):
    table = np.loadtxt(path, delimiter=",")
    yield {"joints": table[:, :2], "actions": table[:, 2:]}


def load_log(steps=6, **metadata):
    np.savetxt("run.log", np.arange(4 * steps).reshape(steps, 4), delimiter=",")
    lr.register_reader("lab log: v1", ".log", read_log, metadata=metadata)
    return lr.load_dataset("run.log", keys={"joints": "observation.state"})


def test_a_reader_gives_a_rate_names_and_units():
    metadata = load_log(fps=25, names={"joints": ("pan", "lift")}, units={"actions": "Degrees"}).metadata
    assert metadata["fps"] == 25
    assert metadata["names"] == {"observation.state": ["pan", "lift"]}
    assert metadata["units"] == {"action": ["degrees", "degrees"]}


def test_a_readers_changed_metadata_is_not_served_from_the_cache():
    assert load_log(fps=25).metadata["fps"] == 25
    lr.register_reader("lab log: v1", ".log", read_log, metadata=lambda path: {"fps": np.float32(len(path.name))})
    assert lr.load_dataset("run.log", keys={"joints": "observation.state"}).metadata["fps"] == 7


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"rate": 25}, "cannot declare 'rate'"),
        ({"fps": -1}, "'fps' cannot be -1"),
        ({"names": ["pan", "lift"]}, "as a dict by key"),
        ({"names": {"joint": ["pan", "lift"]}}, "no key 'joint'. Did you mean 'joints'"),
        ({"names": {"joints": ["pan", ["a", "b"]]}}, "'names' cannot be"),
        ({"units": {"actions": ["degrees"] * 3}}, "'actions' has 2 values"),
    ],
)
def test_a_readers_wrong_metadata_is_refused(metadata, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        load_log(**metadata)


def write_arrays(dataset, path):
    np.savez(path, actions=dataset[:]["action"], about=json.dumps([dataset.metadata["fps"], dataset.tasks]))
    return ["the observations"]


@pytest.mark.parametrize("choice", [{}, {"format": "arrays"}])
def test_an_exporter_is_chosen_by_suffix_or_by_name(choice):
    demos = load_log(steps=3, fps=25)
    lr.register_exporter("arrays", write_arrays, suffix=None if choice else ".npz")
    assert lr.convert(demos.root, "out/a.npz", task="Lift", **choice)[-1] == "the observations"
    with np.load("out/a.npz") as saved:
        assert saved["actions"].tolist() == [[2, 3], [6, 7]]
        assert json.loads(saved["about"].item()) == [25, ["Lift"]]
    assert [path.name for path in Path("out").iterdir()] == ["a.npz"]


def yielding(dataset, path):
    path.write_text("x")
    yield "all"


@pytest.mark.parametrize(("write", "losses"), [(yielding, ["all"]), (lambda dataset, path: path.write_text("x"), [])])
def test_an_exporter_may_yield_its_losses_or_return_something_else(write, losses):
    load_log()
    lr.register_exporter("text", write)
    assert lr.convert("run.log", "a", format="text", keys={"joints": "observation.state"}) == losses
    assert Path("a").read_text() == "x"


@pytest.mark.parametrize("write", [lambda dataset, path: None, lambda dataset, path: path.write_text("half") / 0])
def test_an_exporter_that_fails_leaves_nothing(write):
    lr.register_exporter("broken", write)
    with pytest.raises((lr.LeRobotRLError, ZeroDivisionError)):
        lr.convert(load_log().root, "out/a", format="broken")
    assert not list(Path("out").iterdir())


class Greedy(lr.StepSampler):
    """The steps with the highest priorities, and otherwise the newest."""

    def reset(self):
        self.priorities = {}

    def choose(self, count):
        newest_first = self.starts.members()[::-1].tolist()
        steps = sorted(newest_first, key=lambda step: -self.priorities.get(step, 0))[:count]
        return np.array(steps), {"rank": np.arange(count)}

    def update_priority(self, index, priority):
        self.priorities.update(zip(index.tolist(), priority.tolist(), strict=True))


def test_a_sampler_chooses_steps_and_is_given_priorities():
    view = load_log().view(sampler=Greedy(), frame_stack=2)
    batch = view.sample(3)
    assert batch["index"].tolist() == [4, 3, 2]
    assert batch["rank"].tolist() == [0, 1, 2]
    assert batch[STATE][0].tolist() == [[12, 13], [16, 17]]
    view.update_tensordict_priority(batch.set("td_error", torch.tensor([0.0, 1.0, 5.0])))
    assert view.sample(3)["index"].tolist() == [2, 3, 4]


def test_a_sampler_that_chooses_an_absent_step_is_refused():
    class Ahead(lr.StepSampler):
        def choose(self, count):
            return self.starts.members()[-count:] + 1

    with pytest.raises(lr.LeRobotRLError, match="gave step 5, which is not among its starts"):
        load_log().view(sampler=Ahead()).sample(2)
